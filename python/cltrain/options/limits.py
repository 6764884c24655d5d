"""The largest input that a run takes. Each is set well above real use."""

from cltrain.errors import InputError

PIXELS = 1 << 27
"""The pixels of one image: 134 million, past the largest phone cameras."""
CLASSES = 100_000
TASKS = 10_000
UNPACKED_BYTES = 1 << 36
"""The contents of an npz or IDX archive, which must also fit in the machine's memory."""
MANIFEST_BYTES = 1 << 30


def check(what: str, count: int, most: int, remedy: str = "") -> None:
    """Refuses a count that is past its limit."""
    if count > most:
        raise InputError(f"there are {count:,} {what}, and the limit is {most:,}{remedy}")
