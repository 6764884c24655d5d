"""Telling from its name that a file, a folder or a column stands for a part of a split."""

import re
from pathlib import Path

from cltrain.errors import notify

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "validation"),
}
_WORD = re.compile(
    f"({'|'.join(SPLIT_NAMES)}|evaluation)(val|valid)?(sets?|data|images|imgs|split|list)?"
)
_WORDS = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_OF_A_SPLIT = re.compile("(splits?|folds?|kfold|partition|holdout)")


def split_in(name: str) -> str | None:
    """The part that a word of the name stands for, as in trainset, seg_test or ValImages."""
    found = (_WORD.fullmatch(word.lower()) for word in _WORDS.findall(name))
    return next((SPLIT_NAMES.get(match[1], "validation") for match in found if match), None)


def suggests_split(name: str) -> bool:
    """Whether a file, an array or a column of this name may say how the data is split."""
    words = _WORDS.findall(name)
    return bool(split_in(name)) or any(_OF_A_SPLIT.fullmatch(word.lower()) for word in words)


def counterparts(path: Path) -> list[Path]:
    """What lies beside a training file or folder under the same name for another part.

    For real_train.txt these are real_test.txt and real_val.txt, with the test part first.
    """

    def without_part(name: str) -> str:
        return _WORDS.sub(lambda word: "" if split_in(word[0]) else word[0].lower(), name)

    if split_in(path.name) != "train":
        return []
    found = [
        (part, other)
        for other in path.parent.iterdir()
        if (part := split_in(other.name)) in ("test", "validation")
        and without_part(other.name) == without_part(path.name)
    ]
    return [other for _, other in sorted(found)]


def note_unused(what: object, remedy: str) -> None:
    """Tells the user of a split that the run does not follow."""
    notify(f"{what} may hold a split of the data, which is not used: {remedy}")
