"""Reading a stored file, and checking it against its layout, which is a typed dictionary."""

import json
import math
import typing
from pathlib import Path
from typing import Annotated, Any

import cattrs

from cltrain.errors import InputError

_MOST_BYTES = 1 << 28
_CONVERTER = cattrs.Converter()


def _as_it_is(value: Any, kind: type) -> Any:
    """cattrs would convert the value, and so take "7" for a number or 7 for a name."""
    is_number = type(value) in (int, float) and math.isfinite(value)
    if not (is_number if kind is float else type(value) is kind):
        raise TypeError(f"it is no {kind.__name__}")
    return value


def _within_bounds(value: Any, hint: Any) -> Any:
    kind, wanted, holds = typing.get_args(hint)
    if not holds(_CONVERTER.structure(value, kind)):
        raise ValueError(f"it must be {wanted}")
    return value


def _list(value: Any, hint: Any) -> list[Any]:
    """cattrs would take any iterable, such as the letters of a name."""
    (kind,) = typing.get_args(hint)
    return [_CONVERTER.structure(item, kind) for item in _as_it_is(value, list)]


for _kind in (str, int, float, bool):
    _CONVERTER.register_structure_hook(_kind, _as_it_is)
_CONVERTER.register_structure_hook_func(lambda h: typing.get_origin(h) is Annotated, _within_bounds)
_CONVERTER.register_structure_hook_func(lambda hint: typing.get_origin(hint) is list, _list)


def read_json(file: Path) -> Any:
    """The contents of a JSON file."""
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise InputError(f"{file} is larger than the limit of {_MOST_BYTES} bytes")
        return json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{file} is damaged, and no JSON: {error}") from error


def check_format(file: Path, contents: Any, newest: int, what: str) -> None:
    """Refuses the file of another program, or of a later release."""
    if not isinstance(contents, dict) or type(contents.get("format")) is not int:
        raise InputError(f"{file} has no format number, so it is no {what} of clkernels")
    if (number := contents["format"]) > newest:
        raise InputError(f"{file} has the newer format {number}: upgrade clkernels to read it")


def check(file: Path, contents: dict[str, Any], layout: type) -> None:
    """Refuses contents that do not have the layout. Keys that it does not name are left alone."""
    try:
        _CONVERTER.structure(contents, layout)
    except cattrs.ClassValidationError as error:
        (_, note), *_ = error.group_exceptions()[0]
        raise damaged(file, note.name) from error


def damaged(file: Path, key: str) -> InputError:
    """The error for a file in which this key is wrong."""
    return InputError(f'{file} is damaged: its "{key}" is missing or malformed')
