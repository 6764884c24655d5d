"""Whole continual-learning experiments on top of clkernels."""

import importlib
from typing import TYPE_CHECKING, Any

from cltrain.errors import DivergedError, InputError, RunError

if TYPE_CHECKING:
    from cltrain import methods
    from cltrain.methods.unified import Term
    from cltrain.models.network import Outputs
    from cltrain.runner import run
    from cltrain.strategy.base import Strategy
    from cltrain.strategy.context import StrategyContext
    from cltrain.strategy.plugin import Plugin
    from cltrain.strategy.terms import Batch, LossTerm, all_samples, new_samples
    from cltrain.trained import Trained, load

__all__ = [
    "Batch",
    "DivergedError",
    "InputError",
    "LossTerm",
    "Outputs",
    "Plugin",
    "RunError",
    "Strategy",
    "StrategyContext",
    "Term",
    "Trained",
    "all_samples",
    "load",
    "methods",
    "new_samples",
    "run",
]

_ON_DEMAND = {
    "run": "runner",
    "load": "trained",
    "Trained": "trained",
    "Term": "methods.unified",
    "Outputs": "models.network",
    "Strategy": "strategy.base",
    "StrategyContext": "strategy.context",
    "Plugin": "strategy.plugin",
} | dict.fromkeys(["Batch", "LossTerm", "all_samples", "new_samples"], "strategy.terms")


def __getattr__(name: str) -> Any:
    # On demand, so that the command line can answer --help without loading torch.
    if name in _ON_DEMAND:
        return getattr(importlib.import_module(f"cltrain.{_ON_DEMAND[name]}"), name)
    if name == "methods":
        return importlib.import_module("cltrain.methods")
    raise AttributeError(f"module 'cltrain' has no attribute {name!r}")
