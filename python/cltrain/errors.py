"""The ways in which a run fails that are not bugs."""

import difflib
import warnings
from collections.abc import Collection
from typing import Any


class InputError(ValueError):
    """An option, a file or a model that the run cannot use."""


class Notice(UserWarning):
    """Something that a run does otherwise than the user may expect."""


def notify(message: str) -> None:
    """Issues a `Notice`."""
    warnings.warn(message, Notice, stacklevel=3)


class NearChance(Notice):
    """A run has ended hardly better than guessing."""


class RunError(Exception):
    """A run that began could not go on."""


class StorageError(RunError, OSError):
    """A file could not be written, as on a full disk. What was written before is whole."""


class DivergedError(RunError, FloatingPointError):
    """The loss or the weights stopped being finite. `results` holds the tasks that finished."""

    def __init__(self, message: str, results: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.results = results or {}


class UnknownOption(InputError):
    """An option that does not exist. The command line words it again, with the flags' dashes."""

    def __init__(self, name: str, known: Collection[str]) -> None:
        super().__init__(name, known)
        self.name, self.known = name, known

    def __str__(self) -> str:
        return _unknown("option", self.name, self.known)


def check_known(what: str, name: object, known: Collection[str]) -> None:
    """Refuses a name that is not among the known ones, and suggests the nearest."""
    if name not in known:
        raise InputError(_unknown(what, name, known))


def _unknown(what: str, name: object, known: Collection[str]) -> str:
    close = difflib.get_close_matches(str(name).lower(), list(known), n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    listed = ", ".join(list(known)[:100])
    if len(known) > 100:
        listed += ", and more"
    choices = f"The choices are {listed}." if known else "There are none."
    return f"unknown {what} {name!r}.{hint} {choices}"
