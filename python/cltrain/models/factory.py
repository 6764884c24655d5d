"""A user's model by the name of what makes it: `package.module:factory`."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from torch import nn

from cltrain.errors import InputError
from cltrain.options import importing


def is_named(name: str) -> bool:
    """Whether the name has the form `module:factory`."""
    return re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", name) is not None


def find(name: str) -> Callable[..., Any]:
    """The function or class of that name."""
    found = importing.find(name, "--model", "")[1]
    if not callable(found) or isinstance(found, nn.Module):
        raise InputError(f"--model {name} must be a function or a class that makes a model")
    return found


def build(name: str, classes: int) -> nn.Module:
    """The factory gets the number of classes, if it takes one."""
    make = find(name)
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
    try:
        given = signature.bind(
            *[classes] * (needs and not keywords), **dict.fromkeys(keywords[:1], classes)
        )
    except TypeError as error:
        raise InputError(
            f"--model {name} must take the number of classes, or nothing: {error}"
        ) from error
    if not isinstance(model := make(*given.args, **given.kwargs), nn.Module):
        raise InputError(f"--model {name} returned {type(model).__name__}, not a torch module")
    return model
