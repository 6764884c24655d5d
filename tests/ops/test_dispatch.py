import subprocess
import sys
from pathlib import Path

import pytest
import torch

import clkernels as ck
from clkernels.backends.native import modules


def step(dtype=torch.float32):
    ck.fisher_ascent_(*([torch.ones(3, dtype=dtype)] for _ in range(3)), lr=1.0, damping=1.0)


def test_the_kernel_serves_fp32_and_the_reference_float64():
    with ck.record_backends() as both:
        with ck.record_backends() as first:
            step()
        step(torch.float64)
    assert (first, both) == ({"fisher_ascent_": "cpu"}, {"fisher_ascent_": "cpu+reference"})
    assert "float64" in ck.explain_backends("cpu", torch.float64)["fisher_ascent_"].reason


@pytest.mark.parametrize(
    ("backend", "dtype", "cause"),
    [
        ("cuda", torch.float32, "tensors are on cpu"),
        ("triton", torch.float32, "tensors are on cpu"),
        ("cpu", torch.float64, "float64"),
    ],
)
def test_a_forced_backend_never_falls_back(backend, dtype, cause):
    with ck.use_backend(backend), pytest.raises(ck.BackendError, match=cause):
        step(dtype)


def test_the_build_links_to_no_torch_and_so_outlives_an_upgrade():
    binary = Path(modules.load("cpu").__file__).read_bytes()
    assert b"libc." in binary or b"libSystem" in binary
    assert b"libtorch" not in binary
    assert b"libc10" not in binary


def test_an_unknown_backend():
    with pytest.raises(ValueError, match="unknown backend 'gpu'"), ck.use_backend("gpu"):
        pass


def test_without_the_module_the_first_call_updates_once_and_warns_once():
    program = """
import sys, warnings, torch
sys.modules["clkernels._cpu"] = None
warnings.simplefilter("always")
import clkernels as ck
weight = torch.zeros(1)
for _ in range(2):
    ck.fisher_ascent_([weight], [torch.ones(1)], [torch.zeros(1)], lr=1, damping=1, temperature=0)
    ck.accumulate_squares_([torch.zeros(1)], [torch.ones(1, 1)])
    print(weight.item())
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["1.0", "2.0"]
    assert done.stderr.count("FallbackWarning") == 1
    assert "install a C++17 compiler" in done.stderr


def test_unbuilt_sources_are_told_apart_from_a_failed_build(tmp_path, monkeypatch):
    monkeypatch.setattr(modules, "load", lambda _: __import__("no_such_module"))
    monkeypatch.setattr(modules, "_ABOVE_PACKAGE", tmp_path)
    assert "was not built" in modules.missing.__wrapped__("cpu", torch.device("cpu"))
    (tmp_path / "csrc" / "cpu").mkdir(parents=True)
    assert "start Python in another" in modules.missing.__wrapped__("cpu", torch.device("cpu"))
