"""The ways in which a run fails that are not bugs."""

import difflib
from collections.abc import Collection
from typing import Any


class InputError(ValueError):
    """An option, a file or a model that the run cannot use."""


class DivergedError(FloatingPointError):
    """The loss or the weights stopped being finite. `results` holds the tasks that finished."""

    def __init__(self, message: str, results: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.results = results or {}


def check_known(what: str, name: object, known: Collection[str]) -> None:
    if name in known:
        return
    close = difflib.get_close_matches(str(name).lower(), list(known), n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    choices = f"The choices are {', '.join(known)}." if known else "There are none."
    raise InputError(f"unknown {what} {name!r}.{hint} {choices}")
