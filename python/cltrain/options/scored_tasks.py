"""`--score-after`: the tasks after which a run is scored."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from cltrain.errors import InputError

_NUMBER = r"0*[1-9][0-9]{0,8}"


class ScoredTasks(NamedTuple):
    """Task numbers, which count from 1. A run also scores after its last task."""

    every: int | None
    listed: frozenset[int] = frozenset()

    @classmethod
    def parse(cls, words: Iterable[str]) -> "ScoredTasks":
        text = " ".join(words).replace(",", " ").strip().lower()
        if text == "all":
            return cls(1)
        if found := re.fullmatch(rf"every[\s:=-]*({_NUMBER})", text):
            return cls(int(found[1]))
        numbers = [word for word in text.split() if word != "last"]
        if text and all(re.fullmatch(_NUMBER, word) for word in numbers):
            return cls(None, frozenset(map(int, numbers)))
        raise InputError(
            f"--score-after takes all, last, every N, or task numbers from 1, as in 1,5,10, not "
            f"{text!r}"
        )

    @property
    def are_all(self) -> bool:
        return self.every == 1

    def has(self, number: int) -> bool:
        return number in self.listed if self.every is None else number % self.every == 0
