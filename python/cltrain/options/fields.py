"""Filling a dataclass of options from text or Python values, with errors that name the option."""

import ast
import csv
import dataclasses
import inspect
import itertools
import math
import numbers
import os
import textwrap
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from cltrain.errors import InputError, UnknownOption, check_known

T = TypeVar("T")

Count = Annotated[int, "at least 1", lambda value: value >= 1]
Size = Annotated[int, "at least 0", lambda value: value >= 0]
Positive = Annotated[float, "positive", lambda value: value > 0]
Weight = Annotated[float, "at least 0", lambda value: value >= 0]
Fraction = Annotated[float, "at least 0 and below 1", lambda value: 0 <= value < 1]
Share = Annotated[float, "above 0 and at most 1", lambda value: 0 < value <= 1]
Even = Annotated[int, "even and at least 2", lambda value: value >= 2 and value % 2 == 0]

_SWITCHES = {"true": True, "yes": True, "on": True, "1": True}
_SWITCHES |= {"false": False, "no": False, "off": False, "0": False}


def build(options: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """The dataclass with those values. `prefix` is what its flags start with, such as "method."."""
    given = converted(options, values, prefix)
    for field in dataclasses.fields(options):  # type: ignore[arg-type]
        if field.name not in given and default_of(field) is dataclasses.MISSING:
            raise InputError(f"{flag(prefix + field.name)} has no default, so it must be given")
    try:
        return options(**given)
    except (ValueError, AssertionError) as error:  # from a user's __post_init__
        raise InputError(f"{flag(prefix)}*: {error or 'an assertion on them failed'}") from error


def converted(options: type, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values in the types of the dataclass's fields."""
    hints = _hints(options)
    if unknown := values.keys() - hints.keys():
        raise UnknownOption(prefix + min(unknown), [prefix + known for known in hints])
    return {
        name: _convert(flag(prefix + name), value, hints[name]) for name, value in values.items()
    }


def _hints(options: type) -> dict[str, Any]:
    hints = typing.get_type_hints(options, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(options)}


def default_of(field: dataclasses.Field[Any]) -> Any:
    """The field's default, or `dataclasses.MISSING`."""
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


def check_types(options: type, owner: str) -> None:
    """Refuses a field that a flag could not set, or that a checkpoint could not hold."""
    try:
        hints = _hints(options)
    except NameError as error:
        raise InputError(f"the types of {owner} cannot be read: {error}") from error
    for field in dataclasses.fields(options):
        if not (field.init and _is_supported(hints[field.name])):
            raise InputError(
                f"{owner}.{field.name} must be a bool, int, float, str or Literal, a tuple[X, ...] "
                "or list of one of those, or any of these or None"
            )
        if (default := default_of(field)) is not dataclasses.MISSING:
            _convert(f"the default of {owner}.{field.name}", default, hints[field.name])


def _is_supported(hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return len(arguments) == 2 and type(None) in arguments and _is_supported(_not_none(hint))
    if origin in (Annotated, list) or (origin is tuple and arguments[1:] == (...,)):
        return _is_supported(arguments[0])
    return origin is Literal or hint in (bool, int, float, str)


def _not_none(hint: Any) -> Any:
    return next(kind for kind in typing.get_args(hint) if kind is not type(None))


def flag(name: str) -> str:
    """The command-line form of an option's name."""
    return "--" + name.replace("_", "-")


def help_texts(options: type, defaults: Mapping[str, Any] = {}) -> dict[str, str]:
    """For each option, what it means and its default, as argparse takes a flag's help."""
    texts = {}
    for field, text in _documented(options):
        default = defaults.get(field.name, default_of(field))
        if isinstance(default, tuple | list):
            default = ",".join(map(str, default))
        if default is dataclasses.MISSING:
            text += " It must be given."
        elif default not in (None, ""):
            text += f" Default: {default}."
        texts[field.name] = text.replace("%", "%%")
    return texts


def _documented(options: type) -> list[tuple[dataclasses.Field[Any], str]]:
    """Each field with the docstring under it, which Python does not keep."""
    texts = {}
    for owner in reversed(options.__mro__[:-1]):
        try:
            source = textwrap.dedent(inspect.getsource(owner))
            body = typing.cast(ast.ClassDef, ast.parse(source).body[0]).body
        except (OSError, TypeError, SyntaxError):  # a class from a notebook has no file
            continue
        for field, below in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                texts[ast.unparse(field.target)] = " ".join(
                    str(getattr(below.value, "value", "")).split()
                )
    return [(field, texts.get(field.name, "")) for field in dataclasses.fields(options)]


def _convert(name: str, value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else _convert(name, value, _not_none(hint))
    if origin is Annotated:
        value = _convert(name, value, arguments[0])
        if len(arguments) == 3 and callable(arguments[2]) and not arguments[2](value):
            raise InputError(f"{name} must be {arguments[1]}, not {value}")
        return value
    if origin is Literal:
        choices, text = {str(choice).lower(): choice for choice in arguments}, str(value).strip()
        check_known(f"value of {name}", text.lower(), choices)
        return next((choice for choice in arguments if str(choice) == text), choices[text.lower()])
    if origin is list:
        return list(_convert(name, value, tuple[arguments[0], ...]))  # type: ignore[valid-type]
    if origin is tuple:
        if arguments[0] is str:  # names, which may hold spaces, and commas within quotes
            value = (
                next(csv.reader([value.replace("\n", ",")], skipinitialspace=True), [])
                if isinstance(value, str)
                else value
            )
            return tuple(
                str(item).strip() for item in (value if isinstance(value, Iterable) else [value])
            )
        if isinstance(value, str):
            value = value.replace(",", " ").split()
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(name, item, arguments[0]) for item in items)
    return _convert_plain(name, value, hint)


def _convert_plain(name: str, value: Any, kind: type) -> Any:
    try:
        if kind is bool:
            return _SWITCHES[str(value).lower()]
        if kind is str:
            return str(os.fsdecode(value))  # a checkpoint cannot hold NumPy's kind of str
        if kind is int and isinstance(value, str | numbers.Integral):
            return int(value)
        if kind is float and math.isfinite(float(value)):
            return float(value)
    except (KeyError, TypeError, ValueError):
        pass
    wanted = {bool: "true or false", str: "text", int: "a whole number", float: "a finite number"}
    raise InputError(f"{name} must be {wanted[kind]}, not {value!r}")
