"""Reading a user's text file in any of the encodings that editors and spreadsheets save."""

import math
from pathlib import Path

import charset_normalizer

from cltrain.errors import InputError, notify

_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]


def read_text(file: Path) -> str:
    """The file's text, without a byte order mark."""
    # Every encoding that can decode the file is kept, and Unicode wins. A choice by likelihood
    # would take some valid UTF-8 for Windows-1252.
    readings = charset_normalizer.from_bytes(
        file.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not readings:
        raise InputError("it is no text in a known encoding: save it as UTF-8")
    reading = min(readings, key=lambda match: _ENCODINGS.index(match.encoding))
    if reading.encoding == "cp1252":
        notify(f"{file} is read as Windows-1252: if names look wrong, save it as UTF-8")
    return str(reading)
