import importlib
import inspect
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import cltrain
from cltrain.cli import main
from cltrain.strategy import registry
from cltrain.strategy.resolving import resolve

SOURCE = """
import cltrain
from twin_neighbour import VERSION

class Mine(cltrain.Strategy):
    versions = {}, VERSION

    def begin_task(self, task, optimizer):
        print("versions", self.versions)
"""
QUICK = {"tasks": 2, "steps": 1, "device": "cpu"}


@pytest.fixture(autouse=True)
def _as_it_was(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield
    for name in ("twin", "twin_neighbour"):
        sys.modules.pop(name, None)


def test_the_tables_list_each_named_class_with_its_summary():
    found = {registry.METHOD: {}, registry.PLUGIN: {}}
    for file in Path(cltrain.methods.__file__).parent.glob("[!_]*.py"):
        module = importlib.import_module(f"cltrain.methods.{file.stem}")
        for name, kind in inspect.getmembers(module, inspect.isclass):
            if kind.__module__ == module.__name__ and isinstance(vars(kind).get("name"), str):
                role = registry.PLUGIN if issubclass(kind, cltrain.Plugin) else registry.METHOD
                summary = kind.__doc__.partition("\n")[0].removesuffix(".")
                found[role][kind.name] = f"{module.__name__}:{name}", summary
    assert found == {role: registry.built_in(role) for role in found}


@pytest.fixture
def twins(tmp_path):
    """Two versions of one method, each with a neighbour that it imports."""
    for version in (1, 2):
        (folder := tmp_path / f"v{version}").mkdir()
        (folder / "twin.py").write_text(SOURCE.format(version))
        (folder / "twin_neighbour.py").write_text(f"VERSION = {version}")
    return [f"{tmp_path}/v{version}/twin.py:Mine" for version in (1, 2)]


def test_files_of_the_same_name_each_run_and_load_their_own_class(twins, arrays, tmp_path, capsys):
    for version, method in enumerate(twins, 1):
        cltrain.run(method=method, dataset=arrays, out=tmp_path / str(version), **QUICK)
        assert capsys.readouterr().out == f"versions {(version, version)}\n" * 2
    for version in (1, 2):
        assert cltrain.load(tmp_path / str(version))._learner.strategy.versions == (version,) * 2


def test_a_sweep_tells_them_apart_too(twins, arrays, tmp_path, capsys):
    np.savez(tmp_path / "data.npz", **arrays)
    (tmp_path / "s.yaml").write_text(f"tasks: 1\nsteps: 1\nsweep: {{method: {twins}}}")
    files = {"config": "s.yaml", "dataset": "data.npz", "out": "out"}
    assert main(["run", *(f"--{flag}={tmp_path / name}" for flag, name in files.items())]) == 0
    assert capsys.readouterr().out.startswith("versions (1, 1)\nversions (2, 2)\n")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("derpp", {"preset": "mnist-derpp-200"}),
        ("koppa", {"preset": "cifar100-koppa"}),
        ("vcl", {"model": "facebook/dinov2-small"}),
        ("ncm", {"model": "facebook/dinov2-small"}),
    ],
)
def test_a_copy_of_a_built_in_method_gets_its_defaults(tmp_path, name, options):
    kind = registry.find(name, registry.METHOD)[1]
    shutil.copy(inspect.getfile(kind), tmp_path / "twin.py")
    copied = resolve(options | {"method": f"{tmp_path}/twin.py:{kind.__name__}"}).flat()
    assert copied | {"method": name} == resolve(options | {"method": name}).flat()
