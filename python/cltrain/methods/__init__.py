"""The built-in methods and plug-ins, to subclass: `cltrain.methods.DERPlusPlus` and the others.

Each is one file here, and one line in the table of `strategy/registry.py`.
"""

import pkgutil
from typing import Any

from cltrain.strategy import registry

_PATHS = {
    registry.class_name(entry.path): entry.path
    for role in (registry.METHOD, registry.PLUGIN)
    for entry in registry.built_in(role).values()
}
__all__ = sorted(_PATHS)


def __getattr__(name: str) -> Any:
    # On demand, so that a run imports only its own method.
    if name in _PATHS:
        return pkgutil.resolve_name(_PATHS[name])
    raise AttributeError(f"module 'cltrain.methods' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
