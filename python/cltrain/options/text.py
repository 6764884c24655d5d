"""Reading a user's text file in any of the encodings that editors and spreadsheets save."""

import math
from pathlib import Path

import charset_normalizer

from cltrain.errors import InputError, notify


def read_text(file: Path) -> str:
    """The file's text, without a byte order mark."""
    text, is_guess = decoded(file)
    if is_guess:
        note_guess(file)
    return text


def note_guess(files: object) -> None:
    notify(f"{files} is read as Windows-1252: if names look wrong, save it as UTF-8")


def decoded(file: Path) -> tuple[str, bool]:
    """The file's text, and whether its encoding is a guess."""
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
    return str(reading), reading.encoding == "cp1252"
