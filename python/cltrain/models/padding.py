"""Hiding the padding of token ids from a transformers model, which gets nothing but the ids."""

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_hooks = weakref.WeakKeyDictionary[nn.Module, RemovableHandle]()


def takers(model: nn.Module) -> list[nn.Module]:
    """The modules that take ids and an attention mask, and whose config names the padding."""
    return [
        module
        for module in model.modules()
        if getattr(getattr(module, "config", None), "pad_token_id", None) is not None
        and _takes_mask(module)
    ]


def _takes_mask(module: nn.Module) -> bool:
    return {"input_ids", "attention_mask"} <= inspect.signature(module.forward).parameters.keys()


def mask(model: nn.Module) -> None:
    """From now on, the model's token ids come with their mask."""
    for module in takers(model):
        if module not in _hooks:
            _hooks[module] = module.register_forward_pre_hook(_with_mask, with_kwargs=True)


@contextlib.contextmanager
def putting_back(model: nn.Module | None) -> Iterator[None]:
    """Undoes, when the block ends, what `mask` does to a user's model within it."""
    plain = [] if model is None else [module for module in takers(model) if module not in _hooks]
    try:
        yield
    finally:
        for module in filter(_hooks.__contains__, plain):
            _hooks.pop(module).remove()


def _with_mask(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ids = args[0] if args else kwargs.get("input_ids")
    is_masked = args[1:] or kwargs.get("attention_mask") is not None
    # While the Fisher is measured, the outermost `forward` takes no mask, and the next one gets it.
    if is_masked or not isinstance(ids, Tensor) or not _takes_mask(module):
        return None
    return args, kwargs | {"attention_mask": (ids != module.config.pad_token_id).long()}
