"""Whole continual-learning experiments on top of clkernels."""

import importlib
from typing import TYPE_CHECKING, Any

from cltrain.errors import DivergedError, InputError, RunError

if TYPE_CHECKING:
    from cltrain.methods.unified import Term
    from cltrain.runner import run
    from cltrain.trained import Trained, load

__all__ = ["DivergedError", "InputError", "RunError", "Term", "Trained", "load", "run"]

_ON_DEMAND = {
    "run": "cltrain.runner",
    "Term": "cltrain.methods.unified",
    "load": "cltrain.trained",
    "Trained": "cltrain.trained",
}


def __getattr__(name: str) -> Any:
    # On demand, so that the command line can answer --help without loading torch.
    if name in _ON_DEMAND:
        return getattr(importlib.import_module(_ON_DEMAND[name]), name)
    raise AttributeError(f"module 'cltrain' has no attribute {name!r}")
