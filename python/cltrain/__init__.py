"""Whole continual-learning experiments on top of clkernels."""

import importlib
from typing import TYPE_CHECKING, Any

from cltrain.errors import DivergedError, InputError, RunError

if TYPE_CHECKING:
    from cltrain import methods
    from cltrain.deploy.trained import Trained, load
    from cltrain.methods.unified import Term
    from cltrain.models.network import Outputs
    from cltrain.runner import run
    from cltrain.strategy.base import Plugin, Strategy, StrategyContext
    from cltrain.strategy.terms import Batch, LossTerm, all_samples, new_samples, two_views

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
    "two_views",
]

_ON_DEMAND = {
    "run": "runner",
    "load": "deploy.trained",
    "Trained": "deploy.trained",
    "Term": "methods.unified",
    "Outputs": "models.network",
    "Strategy": "strategy.base",
    "StrategyContext": "strategy.base",
    "Plugin": "strategy.base",
} | dict.fromkeys(
    ["Batch", "LossTerm", "all_samples", "new_samples", "two_views"], "strategy.terms"
)


def __getattr__(name: str) -> Any:
    # On demand, so that the command line can answer --help without loading torch.
    if name in _ON_DEMAND:
        return getattr(importlib.import_module(f"cltrain.{_ON_DEMAND[name]}"), name)
    if name == "methods":
        return importlib.import_module("cltrain.methods")
    raise AttributeError(f"module 'cltrain' has no attribute {name!r}")
