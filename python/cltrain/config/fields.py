"""Filling a dataclass of options from text or Python values, with errors that name the option."""

import ast
import csv
import dataclasses
import inspect
import itertools
import math
import numbers
import os
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from cltrain.errors import InputError, check_known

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
    hints = typing.get_type_hints(options, include_extras=True)
    converted = {}
    for name, value in values.items():
        check_known("option", prefix + name, [prefix + known for known in hints])
        converted[name] = _convert(flag(prefix + name), value, hints[name])
    return options(**converted)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def describe(options: type) -> list[tuple[dataclasses.Field[Any], str]]:
    """Each field with the docstring under it, which Python does not keep."""
    texts = {}
    for owner in reversed(options.__mro__[:-1]):
        body = typing.cast(ast.ClassDef, ast.parse(inspect.getsource(owner)).body[0]).body
        for field, below in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                texts[ast.unparse(field.target)] = " ".join(ast.literal_eval(below.value).split())
    return [(field, texts.get(field.name, "")) for field in dataclasses.fields(options)]


def _convert(name: str, value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else _convert(name, value, arguments[0])
    if origin is Annotated:
        base, requirement, holds = arguments
        value = _convert(name, value, base)
        if not holds(value):
            raise InputError(f"{name} must be {requirement}, not {value}")
        return value
    if origin is Literal:
        value = str(value).strip().lower()
        check_known(f"value of {name}", value, arguments)
        return value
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
