"""A user's own model: making it from `package.module:factory`, and hiding its ids' padding."""

import contextlib
import inspect
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from cltrain.errors import InputError
from cltrain.options import importing

_hooks = weakref.WeakKeyDictionary[nn.Module, RemovableHandle]()


def is_factory(name: str) -> bool:
    """Whether the name has the form `module:factory`."""
    return re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", name) is not None


def find_factory(name: str) -> Callable[..., Any]:
    """The function or class of that name."""
    found = importing.find(name, "--model", "")[1]
    if not callable(found) or isinstance(found, nn.Module):
        raise InputError(f"--model {name} must be a function or a class that makes a model")
    return found


def from_factory(name: str, classes: int) -> nn.Module:
    """The model from that factory, which gets the number of classes if it takes one."""
    make = find_factory(name)
    signature = inspect.signature(make)
    keywords = [
        key for key in ("num_classes", "n_classes", "classes") if key in signature.parameters
    ]
    if not keywords and any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        keywords = [] if isinstance(make, type) else ["num_classes"]  # as torchvision's and timm's
    needs = any(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in signature.parameters.values()
    )
    positional = [classes] if needs and not keywords else []
    try:
        given = signature.bind(*positional, **dict.fromkeys(keywords[:1], classes))
    except TypeError as error:
        raise InputError(
            f"--model {name} must take the number of classes, or nothing: {error}"
        ) from error
    if not isinstance(model := make(*given.args, **given.kwargs), nn.Module):
        raise InputError(f"--model {name} returned {type(model).__name__}, not a torch module")
    return model


def _takers(model: nn.Module) -> list[nn.Module]:
    """The modules that take ids and an attention mask, and whose config names the padding."""
    return [
        module
        for module in model.modules()
        if getattr(getattr(module, "config", None), "pad_token_id", None) is not None
        and _takes_mask(module)
    ]


def _takes_mask(module: nn.Module) -> bool:
    return {"input_ids", "attention_mask"} <= inspect.signature(module.forward).parameters.keys()


def mask_padding(model: nn.Module) -> None:
    """From now on, a transformers model gets an attention mask with its padded token ids."""
    for module in _takers(model):
        if module not in _hooks:
            _hooks[module] = module.register_forward_pre_hook(_with_mask, with_kwargs=True)


@contextlib.contextmanager
def undoing_masks(model: nn.Module | None) -> Iterator[None]:
    """Undoes, when the block ends, what `mask_padding` does to a user's model within it."""
    plain = [] if model is None else [module for module in _takers(model) if module not in _hooks]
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
