"""Reading a user's text file in any of the encodings that editors and spreadsheets save."""

import math
from pathlib import Path

import charset_normalizer

from cltrain.errors import InputError, notify


def read_text(file: Path) -> str:
    """The file's text, without a byte order mark."""
    # With these settings the first encoding that decodes the file wins. A choice by how likely the
    # letters are would take some valid UTF-8 for Windows-1252.
    reading = charset_normalizer.from_bytes(
        file.read_bytes(),
        cp_isolation=["utf_8", "utf_32", "utf_16", "cp1252"],
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if reading is None:
        raise InputError("it is no text in a known encoding: save it as UTF-8")
    if reading.encoding == "cp1252":
        notify(f"{file} is read as Windows-1252: if names look wrong, save it as UTF-8")
    return str(reading)
