"""A digest of the user's own code in a run, by which a sweep notices that it has been edited."""

import ast
import functools
import hashlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from cltrain.config.settings import Settings
from cltrain.models import factory

_LIBRARIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]


def digests(settings: Settings, start: str) -> dict[str, str]:
    """By module: those of the method, the plug-ins and the model, and their own local imports.

    A process reads each file once for each `start` of a sweep, since it also imports it only once.
    """
    parts = [settings.strategy, *settings.plugins.values()]
    if factory.is_named(settings.config.model):
        parts.append(factory.find(settings.config.model))
    waiting = [getattr(part, "__module__", "") for part in parts]
    found: dict[str, str] = {}
    while waiting:
        name = waiting.pop()
        if name in found or name.partition(".")[0] in ("cltrain", "clkernels"):
            continue
        if (file := _source_of(module := sys.modules.get(name))) and module:
            found[name] = _digest(file, start)
            waiting += _local_imports(module)
    return found


def _source_of(module: ModuleType | None) -> Path | None:
    file = Path(getattr(module, "__file__", None) or "")
    return file if file.suffix == ".py" and file.is_file() else None


def _local_imports(module: ModuleType) -> Iterator[str]:
    for name in _imported_names(Path(inspect.getfile(module)), module.__package__ or ""):
        file = _source_of(sys.modules.get(name))
        if file and not any(map(file.is_relative_to, _LIBRARIES)):
            yield name


@functools.cache
def _imported_names(file: Path, package: str) -> list[str]:
    names = []
    for node in ast.parse(file.read_bytes()).body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names


@functools.cache
def _digest(file: Path, _start: str) -> str:
    """Comments and layout do not count."""
    return hashlib.sha256(ast.unparse(ast.parse(file.read_bytes())).encode()).hexdigest()
