"""Recognising the parts of a split, such as train and test, in the names of files and folders."""

import re
from pathlib import Path

from cltrain.errors import notify

PARTS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "validation"),
}
_WORD = re.compile(
    f"({'|'.join(PARTS)}|evaluation)(val|valid)?(sets?|data|images|imgs|split|list)?"
)
_WORDS = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_OF_A_SPLIT = re.compile("(splits?|folds?|kfold|partition|holdout)")


def part_in(name: str) -> str | None:
    """The part that a word of the name stands for, as in trainset, seg_test or ValImages."""
    found = (_WORD.fullmatch(word.lower()) for word in _WORDS.findall(name))
    return next((PARTS.get(match[1], "validation") for match in found if match), None)


def suggests_split(name: str) -> bool:
    """Whether a file, an array or a column of this name may say how the data is split."""
    words = _WORDS.findall(name)
    return bool(part_in(name)) or any(_OF_A_SPLIT.fullmatch(word.lower()) for word in words)


def counterparts(path: Path) -> list[Path]:
    """What lies beside a training file or folder under the same name for another part.

    For real_train.txt these are real_test.txt and real_val.txt, with the test part first.
    """

    def without_part(name: str) -> str:
        return _WORDS.sub(lambda word: "" if part_in(word[0]) else word[0].lower(), name)

    if part_in(path.name) != "train":
        return []
    found = [
        (part, other)
        for other in path.parent.iterdir()
        if (part := part_in(other.name)) in ("test", "validation")
        and without_part(other.name) == without_part(path.name)
    ]
    return [other for _, other in sorted(found)]


def note_unused(what: object, remedy: str) -> None:
    """Tells the user of a split that the run does not follow."""
    notify(f"{what} may hold a split of the data, which is not used: {remedy}")
