"""Batches and other users' values in a form that `torch.load(weights_only=True)` reads."""

import collections
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

_PLAIN = (bool, int, float, str, bytes, type(None))
_KIND = "clkernels kind"


def encoded(value: Any) -> Any:
    """Only tensors, plain values, lists, tuples and dicts. Other containers leave their name."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, Tensor):
        return value
    if kind in (list, tuple):
        return kind(map(encoded, value))
    named = {_KIND: (kind.__module__, kind.__name__)}
    if isinstance(value, Mapping):
        items = {key: encoded(part) for key, part in value.items()}
        return items if kind is dict else named | {"items": items}
    if isinstance(value, list | tuple):
        return named | {"parts": tuple(map(encoded, value))}
    if kind.__module__ == "numpy":
        return named | {"array": encoded(value.tolist()), "dtype": value.dtype.str}
    if isinstance(value, os.PathLike):
        return named | {"path": os.fspath(value)}
    raise TypeError(
        f"a batch holds a {kind.__name__}, which a checkpoint cannot store safely: let the "
        "collator return only tensors, arrays, numbers and strings"
    )


def decoded(value: Any) -> Any:
    """Imports nothing. A container whose class is not loaded becomes a dict or a tuple."""
    if isinstance(value, list | tuple):
        return type(value)(map(decoded, value))
    if not isinstance(value, dict):
        return value
    if _KIND not in value:
        return {key: decoded(part) for key, part in value.items()}
    if "path" in value:
        return Path(value["path"])
    if "array" in value:
        return sys.modules["numpy"].array(decoded(value["array"]), value["dtype"])[()]
    module, name = value[_KIND]
    kind = getattr(sys.modules.get(module), name, None)
    kind = kind if isinstance(kind, type) else object
    if "parts" in value:
        parts = decoded(value["parts"])
        return kind(*parts) if issubclass(kind, tuple) and hasattr(kind, "_fields") else parts
    items = decoded(value["items"])
    if kind is collections.defaultdict or not issubclass(kind, dict | collections.UserDict):
        return items
    return kind(items)
