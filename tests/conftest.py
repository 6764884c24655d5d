import contextlib
import functools
import importlib.util
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

import clkernels as ck
from clkernels.backends.native import modules
from clkernels.ops import dispatch

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# tools/check_cuda_code.py sets this to the CUDA module that it built for the host.
EMULATOR = os.environ.get("CLKERNELS_EMULATOR")
CPU = ["cpu-avx512", "cpu-avx2", "cpu-portable"]
CUDA = [pytest.param("cuda", marks=pytest.mark.gpu), *(["emulated"] if EMULATOR else [])]
TRITON = [pytest.param("triton", marks=pytest.mark.gpu)]
INTERPRETED = ["interpreted"] if os.environ.get("TRITON_INTERPRET") == "1" else []

# The tier `-m quick`: the library, and those tests of whole runs that cover most in a few seconds.
QUICK = (
    *(f"{folder}/" for folder in ("analysis", "curvature", "nn", "objective", "ops", "optim")),
    "cltrain/data/test_arrays.py",
    "cltrain/data/test_splits.py",
    "cltrain/data/test_texts.py",
    "cltrain/evaluation/test_scoring.py",
    "cltrain/features/",
    "cltrain/methods/test_adapter_methods.py",
    "cltrain/methods/test_growing.py",
    "cltrain/methods/test_online_methods.py",
    "cltrain/models/test_text_encoders.py",
    "cltrain/options/",
    "cltrain/store/test_stored_runs.py",
    "cltrain/store/test_upgrade.py",
    "cltrain/sweep/test_sweep.py",
    "cltrain/training/test_joined_passes.py",
    "integrations/test_continual.py",
    "test_docs.py",
    "test_public_names.py",
    "test_torch_private.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(QUICK):
            item.add_marker("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if item.get_closest_marker("not_interpreted") and "[interpreted" in item.name:
        pytest.skip("too slow for Triton's interpreter")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _away_from_the_users_cache(tmp_path_factory):
    """For fixtures that outlive a test. The hub's cache stays where it was."""
    with pytest.MonkeyPatch.context() as patch:
        usual = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", os.path.join(usual, "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache_home(_away_from_the_users_cache):
    """Each test starts with an empty store of features."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", folder)
        yield Path(folder)


@pytest.fixture
def slow_blas():
    """As on a processor where our product beats torch's, whichever this one is."""
    with mock.patch("clkernels.backends.native.product.outruns_blas", return_value=True) as answer:
        yield answer


@pytest.fixture
def matmul_settings():
    """torch's settings for products on a GPU. `monkeypatch` cannot put their precision back."""
    before = torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision = before


@functools.cache
def _emulator():
    spec = importlib.util.spec_from_file_location("_cuda", EMULATOR)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def forced(name, monkeypatch):
    """Forces a backend, and yields the device of its tensors."""
    backend, _, instructions = name.partition("-")
    with contextlib.ExitStack() as stack:
        if instructions:
            module = modules.load("cpu")
            if instructions not in module.instruction_sets():
                pytest.skip(f"this processor has no {instructions}")
            module.use_instruction_set(instructions)
            stack.callback(module.use_instruction_set, module.instruction_sets()[0])
        if name == "emulated":
            backend = "cuda"
            monkeypatch.setattr(modules, "load", lambda _: _emulator())
            monkeypatch.setitem(dispatch.DEVICE_TYPES, "cuda", "cpu")
        if name == "interpreted":
            backend = "triton"
            monkeypatch.setitem(dispatch.DEVICE_TYPES, "triton", "cpu")
        stack.enter_context(ck.use_backend(backend))
        yield torch.device("cuda" if name in ("cuda", "triton") else "cpu")


def on_each(backends):
    """A fixture that forces each backend in turn: one that cannot serve raises."""

    @pytest.fixture(params=backends)
    def fixture(request, monkeypatch):
        with forced(request.param, monkeypatch) as device:
            yield device

    return fixture


device = on_each(["reference", *CPU, *CUDA, *TRITON, *INTERPRETED])
row_device = on_each(["reference", *CPU, *TRITON, *INTERPRETED])
# Only the kernels that users get, for slow tests.
fused_device = on_each(["cpu", CUDA[0], *TRITON])
fused_row_device = on_each(["cpu", *TRITON])
