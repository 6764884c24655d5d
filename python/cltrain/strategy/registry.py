"""Finding a method or a plug-in: by its name, as `module:Class`, or by an entry point.

Listing them loads no torch, so the built-in ones are read from their source files. A class there is
registered by its `name`, and the first line of its docstring is its summary.
"""

import ast
import functools
import importlib.metadata
from pathlib import Path
from typing import Any, NamedTuple

from cltrain.errors import InputError, check_known
from cltrain.options import importing

ENTRY_POINTS = "clkernels.methods"
METHOD, PLUGIN = "method", "plug-in"


class Entry(NamedTuple):
    """A class that can be named without its module."""

    path: str
    """As `module:Class`."""
    summary: str


@functools.cache
def built_in(role: str) -> dict[str, Entry]:
    """The built-in methods or plug-ins, by name. A plug-in's class name ends in Plugin."""
    entries = {}
    for file in Path(__file__).parents[1].glob("methods/*.py"):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and node.name.endswith("Plugin") == (role == PLUGIN):
                summary = (ast.get_docstring(node) or "").partition("\n")[0].removesuffix(".")
                for line in node.body:
                    if isinstance(line, ast.Assign) and ast.unparse(line.targets[0]) == "name":
                        path = f"cltrain.methods.{file.stem}:{node.name}"
                        entries[ast.literal_eval(line.value)] = Entry(path, summary)
    return dict(sorted(entries.items()))


def installed() -> dict[str, Entry]:
    """The methods and plug-ins that other packages offer, by name."""
    return {
        point.name.lower(): Entry(point.value, f"{point.value}, from another package")
        for point in importlib.metadata.entry_points(group=ENTRY_POINTS)
    }


def find(given: Any, role: str) -> tuple[str, Any]:
    """The name that a run stores for a method or plug-in, and its class, which is checked."""
    if isinstance(given, type):
        path, kind = f"{given.__module__}:{given.__qualname__}", given
        name = next((n for n, entry in built_in(role).items() if entry.path == path), path)
    elif not isinstance(given, str):
        raise InputError(
            f"a {role} is a name or a class, not an instance of {type(given).__name__}"
        )
    elif ":" in given:
        name, kind = importing.find(given.strip(), f"the {role}", how_to_pass(role, given))
    else:
        name, entries = given.strip().lower(), built_in(role)
        if name not in entries:
            entries = installed() | entries
            check_known("method" if role == METHOD else "value of --add", name, entries)
        kind = importing.find(entries[name].path, f"the {role}", "Reinstall its package")[1]
    from cltrain.strategy import validation  # loads torch

    validation.check_class(kind, name, is_plugin=role == PLUGIN)
    return name, kind


def class_name(name: str) -> str:
    """The last word of `module:Outer.Class`. A name without a module is left as it is."""
    return name.rpartition(":")[2].rpartition(".")[2]


def how_to_pass(role: str, name: str) -> str:
    """The advice for a class that cannot be imported by its name."""
    kind = class_name(name.strip())
    flag, keyword = ("--method", f"method={kind}") if role == METHOD else ("--add", f"add=[{kind}]")
    return (
        f"Give {flag} FILE.py:{kind} with the file's path, or from Python pass the class itself, "
        f"as {keyword}, to cltrain.run or cltrain.load"
    )
