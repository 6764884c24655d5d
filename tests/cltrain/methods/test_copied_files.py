"""A built-in method has nothing that a user's own lacks."""

import ast
import importlib
import inspect
import re
import shutil
from pathlib import Path

import pytest
import torch

import cltrain
from tests.cltrain.experiments import METHODS, experiment, suited
from tests.helpers import flat

FOLDER = Path(cltrain.methods.__file__).parent
MANUAL = (Path(__file__).parents[3] / "docs" / "own_method.md").read_text("utf-8")


@pytest.mark.parametrize("name", METHODS)
def test_a_copy_of_a_file_gives_the_same_bits(arrays, tmp_path, name):
    copy = shutil.copy(inspect.getfile(METHODS[name]), tmp_path / f"my_{name}.py")
    options = suited({"method": name, "train_per_class": 6, "buffer_size": 12, "augment": True})
    ends = []
    for method in (name, f"{copy}:{METHODS[name].__name__}"):
        run = experiment(arrays, **options | {"method": method})
        results = run.train(None, progress=False)
        ends.append((flat(run.stepper.parameters()), results["accuracy"], results.keys()))
    assert type(run.strategy) is not METHODS[name]
    assert torch.equal(ends[0][0], ends[1][0])
    assert ends[0][1:] == ends[1][1:]


@pytest.mark.parametrize("file", sorted(FOLDER.glob("[a-z]*.py")), ids=lambda file: file.stem)
def test_a_file_imports_only_what_the_manual_shows(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if not (isinstance(node, ast.ImportFrom) and node.module.startswith("cltrain")):
            continue
        assert node.module in (
            "cltrain",
            "cltrain.options",
            "cltrain.methods",
            "cltrain.methods.shared",
        )
        for name in (alias.name for alias in node.names):
            assert name in importlib.import_module(node.module).__all__
            assert node.module != "cltrain" or re.search(rf"(`|cltrain\.){name}\b", MANUAL), name
