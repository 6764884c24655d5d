"""Whole continual-learning experiments on top of clkernels."""

import importlib
from typing import TYPE_CHECKING, Any

from cltrain.errors import DivergedError, InputError

if TYPE_CHECKING:
    from cltrain.runner import run

__all__ = ["DivergedError", "InputError", "run"]


def __getattr__(name: str) -> Any:
    # On demand, so that the command line can answer --help without loading torch.
    if name == "run":
        return importlib.import_module("cltrain.runner").run
    raise AttributeError(f"module 'cltrain' has no attribute {name!r}")
