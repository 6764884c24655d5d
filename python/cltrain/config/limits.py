"""The largest input that a run takes. Each is set well above real use."""

from cltrain.errors import InputError

PIXELS = 1 << 27
"""Of one image file: 134 million, past the largest phone cameras."""
CLASSES = 100_000
TASKS = 10_000
UNPACKED_BYTES = 1 << 36
"""Of an npz or IDX archive, and never more than the machine's memory."""
MANIFEST_BYTES = 1 << 30


def check(what: str, count: int, most: int, remedy: str = "") -> None:
    """Refuses a count that is past its limit."""
    if count > most:
        raise InputError(f"there are {count:,} {what}, and the limit is {most:,}{remedy}")
