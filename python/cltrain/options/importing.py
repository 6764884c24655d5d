"""Importing users' code by its name: `package.module:Name` or `path/to/file.py:Name`."""

import contextlib
import importlib
import os
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cltrain.errors import InputError

_added: list[str] = []
"""The folders that `find` has put on `sys.path`."""


@contextlib.contextmanager
def restoring_path() -> Iterator[None]:
    """Takes the folders that `find` adds within the block off `sys.path` when it ends.

    They stay until then, because a user's code may import its neighbours late.
    """
    count = len(_added)
    try:
        yield
    finally:
        sys.path[:] = [folder for folder in sys.path if folder not in _added[count:]]
        del _added[count:]


def find(name: str, what: str, advice: str) -> tuple[str, Any]:
    """The name as `module:Name`, and the object. The current folder is searched too."""
    module, _, attribute = name.rpartition(":")
    file = Path(module).expanduser().absolute() if module.endswith(".py") else None
    # An installed command does not look in the current folder by itself.
    if (folder := os.getcwd() if file is None else str(file.parent)) not in sys.path:
        sys.path.append(folder)
        _added.append(folder)
        importlib.invalidate_caches()
    module = module if file is None else file.stem
    try:
        if file is not None and not file.is_file():
            raise ImportError(f"there is no file {file}")
        found = pkgutil.resolve_name(f"{module}:{attribute}")
    except SyntaxError as error:
        place = f"{error.filename}, line {error.lineno}"
        raise InputError(f"{what} {name} cannot be imported: {error.msg} in {place}") from error
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{what} {name} cannot be imported ({error}): it must lie in this folder or on "
            f"PYTHONPATH. {advice}".removesuffix(". ")
        ) from error
    if file is not None and not file.samefile(
        getattr(sys.modules[module], "__file__", None) or "/"
    ):
        raise InputError(f"another module is already called {module}: rename {file}")
    return f"{module}:{attribute}", found
