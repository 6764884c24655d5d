"""Finding the compiled modules, and saying why one cannot be used."""

import functools
import importlib
from pathlib import Path
from types import ModuleType

import torch

_ABOVE_PACKAGE = Path(__file__).parents[3]
_REMEDIES = {
    "cpu": "install a C++17 compiler, then reinstall clkernels",
    "cuda": "put nvcc 12.1 or later on PATH, then reinstall with CLKERNELS_REQUIRE_CUDA=1",
}


@functools.cache
def load(backend: str) -> ModuleType:
    return importlib.import_module(f"clkernels._{backend}")


@functools.cache
def missing(backend: str, device: torch.device) -> str | None:
    """What keeps the module from running on the device, with the remedy; None if nothing does."""
    try:
        module = load(backend)
    except ModuleNotFoundError:
        if backend == "cpu" and (_ABOVE_PACKAGE / "csrc" / "cpu").is_dir():
            return (
                f"clkernels is imported from its sources in {_ABOVE_PACKAGE}, which hold no build: "
                "if it is installed, start Python in another folder; if not, install a C++17 "
                "compiler and run `pip install -e .`"
            )
        return f"clkernels._{backend} was not built: {_REMEDIES[backend]}"
    except ImportError as error:
        return f"clkernels._{backend} does not load ({error}): {_REMEDIES[backend]}"
    if device.type == "cuda" and not torch.cuda.is_available():
        return "clkernels._cuda is built, but torch sees no GPU"
    if backend == "cuda" and (cause := module.unusable_because(device.index or 0)):
        return (
            f"clkernels._cuda cannot run on {device} ({cause}): reinstall with an nvcc that "
            "suits the driver, and with CUDAARCHS=native"
        )
    return None


def describe(backend: str) -> str:
    if backend == "cuda":
        return "CUDA kernel"
    module = load("cpu")
    threads = f"threads: {torch.get_num_threads()}" if module.threaded else "no OpenMP"
    return f"C++ kernel, {module.instruction_sets()[0]}, {threads}"
