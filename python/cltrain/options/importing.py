"""Importing users' code by its name: `package.module:Name` or `path/to/file.py:Name`."""

import contextlib
import importlib
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cltrain.errors import InputError

_added: list[str] = []
"""The folders that `find` has put on `sys.path`."""
_of_files: set[Path] = set()
"""The folders of the files that have been named by their paths."""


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
    file = Path(path) if (path := file_of(name)) else None
    # An installed command does not look in the current folder by itself.
    _search(Path.cwd() if file is None else file.parent)
    if file is not None and file.is_file():
        _give_way_to(file.parent)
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


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        _added.append(str(folder))
        importlib.invalidate_caches()


def _give_way_to(folder: Path) -> None:
    """Lets the folder's modules replace those of the same names beside files named earlier.

    So v2/method.py, and the neighbours that it imports, are not taken for those of v1/.
    """
    files = [file.name for file in folder.glob("*.py")]
    if others := {o for o in _of_files - {folder} if any((o / name).exists() for name in files)}:
        own = {path.stem for path in folder.iterdir()}
        for name, module in list(sys.modules.items()):
            top = name.partition(".")[0]
            if top in own and (source := getattr(module, "__file__", None)):
                stem = Path(source).with_suffix("")
                if any(stem.is_relative_to(other / top) for other in others):
                    del sys.modules[name]
        behind = [place for place in _added if Path(place) in others]
        sys.path[:] = [place for place in sys.path if place not in behind] + behind
    _of_files.add(folder)


def file_of(given: object) -> str | None:
    """The absolute path in a name of the form `path/to/file.py:Name`."""
    module = given.strip().rpartition(":")[0] if isinstance(given, str) else ""
    return str(Path(module).expanduser().absolute()) if module.endswith(".py") else None
