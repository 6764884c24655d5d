"""A folder of images or texts for each class, maybe within train and test folders."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from cltrain.data.convert.images import is_image
from cltrain.data.dataset import as_label
from cltrain.data.read import split_names
from cltrain.data.read.sample_list import Entry
from cltrain.data.read.split_names import SPLIT_NAMES, note_unused, split_in, suggests_split
from cltrain.errors import InputError, notify

_WRAPPERS = ("images", "imgs", "img", "data", "jpegimages")
_LISTS = (".txt", ".csv", ".tsv", ".lst", ".list", ".json", ".mat", ".xlsx")


class FileKind(NamedTuple):
    """The files that are samples."""

    noun: str
    matches: Callable[[Path], bool]
    sidecars: frozenset[str]
    """The suffixes that accompany them. Any other file may be a sample that is left out."""


IMAGES = FileKind(
    "image",
    is_image,
    frozenset([*_LISTS, ".xml", ".xmp", ".aae", ".md", ".yaml", ".db", ".ini", ".html"]),
)
TEXTS = FileKind("text", lambda file: file.suffix.lower() == ".txt", frozenset([".db", ".ini"]))


def subfolders(folder: Path) -> list[Path]:
    """The folders directly in a folder, sorted and without hidden ones."""
    return sorted(child for child in folder.iterdir() if child.is_dir() and not _hidden(child.name))


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def files_in(folder: Path) -> Iterator[str]:
    """Yields the files at any depth that are not hidden."""
    visited = set()
    for parent, children, files in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # a link may lead in a circle
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(name for name in children if not _hidden(name))
        yield from (os.path.join(parent, name) for name in files if not _hidden(name))


def samples_in(folder: Path, kind: FileKind = IMAGES) -> list[str]:
    """Such files at any depth, sorted so that the file system's order does not matter."""
    found, others = [], []
    for path in files_in(folder):
        if kind.matches(Path(path)):
            found.append(path)
        elif Path(path).suffix.lower() not in kind.sidecars:
            others.append(path)
    if others:
        notify(
            f"{len(others)} of the files in {folder} have no known {kind.noun} suffix and are not "
            f"used, such as {os.path.basename(min(others))}"
        )
    return sorted(found, key=as_label)


def _raise(error: OSError) -> None:
    raise InputError(f"cannot read {error.filename}: {error.strerror}") from error


def _holds_samples(folder: Path, kind: FileKind) -> bool:
    """Whether samples lie directly in the folder."""
    return any(map(kind.matches, folder.iterdir()))


def _with_samples(folder: Path, kind: FileKind) -> list[Path]:
    """The subfolders that have samples at any depth."""
    return [c for c in subfolders(folder) if any(kind.matches(Path(path)) for path in files_in(c))]


def unwrapped(root: Path, kind: FileKind = IMAGES) -> Iterator[Path]:
    """Yields the root, and then each folder that merely wraps the data, as an archive's does."""
    yield root
    inside = _with_samples(root, kind)
    if len(inside) == 1 and subfolders(inside[0]) and not _holds_samples(inside[0], kind):
        is_wrapper = len(subfolders(root)) == 1 or inside[0].name.lower() in _WRAPPERS
        if (is_wrapper or _with_samples(inside[0], kind)[1:]) and not split_folders(root, kind):
            yield from unwrapped(inside[0], kind)


def by_class(folder: Path, part: str = "train", kind: FileKind = IMAGES) -> list[Entry]:
    """Lists the samples of a folder that holds one subfolder for each class."""
    inside = _with_samples(folder, kind)
    if len(inside) == 1 and inside[0].name.lower() in _WRAPPERS:
        if not _with_samples(inside[0], kind):
            if part != "train":
                notify(f"{inside[0]} has no class folders, so it is not used")
                return []
            raise InputError(f"{inside[0]} needs a folder for each class, or else give a manifest")
        return by_class(inside[0], part, kind)
    if subfolders(folder) and _holds_samples(folder, kind):
        notify(f"the {kind.noun}s directly in {folder} have no class folder, so they are not used")
    entries: list[Entry] = []
    seen: dict[str, Path] = {}
    for class_folder in subfolders(folder):
        if not (paths := samples_in(class_folder, kind)):
            notify(f"{class_folder} holds no {kind.noun}s, so it is no class")
        elif seen.setdefault(label := as_label(class_folder.name), class_folder) != class_folder:
            raise InputError(f"two folders in {folder} have names that read {label}: rename one")
        entries += [Entry(path, label, part) for path in paths]
    return entries


def split_folders(root: Path, kind: FileKind = IMAGES) -> dict[Path, str]:
    """The folders that are parts of a split, such as train and test, with the part of each.

    It is empty if the classes lie directly in the root, even if a class is called train.
    """
    inside = subfolders(root)
    named = {c: SPLIT_NAMES[c.name.lower()] for c in inside if c.name.lower() in SPLIT_NAMES}
    loose = {c: part for c in inside if (part := split_in(c.name))}
    nested = {folder: part for folder, part in loose.items() if subfolders(folder)}
    # One name such as freight_train may be a class's. With a test folder beside it, it is a part.
    is_split = "train" in nested.values() and (
        len(set(loose.values())) > 1 or nested.keys() == {*inside}
    )
    if is_split:
        # Beside train and test, a folder such as trainval or test_hard may repeat their images.
        named |= {folder: part for folder, part in loose.items() if part not in named.values()}
    train = next((folder for folder, part in named.items() if part == "train"), None)
    if train is not None and subfolders(train):
        return named
    flat = next((folder for folder, part in loose.items() if part == "train"), None)
    if (
        flat
        and (train or len(set(loose.values())) > 1)
        and loose.keys() >= {*_with_samples(root, kind)}
    ):
        raise InputError(f"{flat} needs a folder for each class, or else give a CSV manifest")
    return {}


def entries_in(root: Path, kind: FileKind = IMAGES) -> list[Entry]:
    """Lists the samples of a folder with their classes and parts."""
    *above, folder = unwrapped(root, kind)
    split = split_folders(folder, kind)
    if above and not split and subfolders(folder)[1:]:
        notify(f"the folders in {folder} are taken as the classes")
    if split:
        for child in subfolders(folder):
            if child not in split:
                notify(f"{child} is called none of train, test and val, so it is not used")
            elif not subfolders(child):
                notify(f"{child} has no class folders, so it is not used")
        entries = [entry for pair in split.items() for entry in by_class(*pair, kind)]
    else:
        entries = _flat(folder, kind)
    if not entries:
        raise InputError(f"{root} needs a folder of {kind.noun}s for each class")
    if all(entry.part == "train" for entry in entries):
        _note_other_splits([*above, folder])
    return entries


def _flat(root: Path, kind: FileKind) -> list[Entry]:
    """Classes that lie directly in the root. Each may have train and test folders of its own."""
    entries, classes = by_class(root, "train", kind), _with_samples(root, kind)
    if len(classes) == 1 and classes[0].name.lower() in _WRAPPERS:
        return entries
    split: dict[str, str] = {}
    inner_names = set()
    for folder in classes:
        inner = _with_samples(folder, kind)
        named = {str(child): part for child in inner if (part := split_in(child.name))}
        if len(named) == len(inner) and not _holds_samples(folder, kind):
            split |= named
        elif named and len(set(named.values())) > 1:
            note_unused(folder, f"put all of its {kind.noun}s in its train and test folders")
        inner_names.add(tuple(child.name for child in inner if str(child) not in named))
        if split_in(folder.name) in ("test", "validation"):
            notify(
                f"{folder} is taken as a class. As a test part, it needs a train folder beside it"
            )
    if len(classes) > 1 and len(inner_names) == 1 and len(shared := inner_names.pop()) > 1:
        notify(
            f"{', '.join(folder.name for folder in classes[:5])} are taken as the classes, though "
            f"each holds the folders {', '.join(shared[:5])}. If they are the parts of a split, "
            "call them train and test"
        )
    if "train" not in split.values():
        return entries

    def part_of(path: str) -> str:
        return split.get(str(root.joinpath(*Path(path).relative_to(root).parts[:2])), "train")

    return [entry._replace(part=part_of(entry.path)) for entry in entries]


def _note_other_splits(folders: list[Path]) -> None:
    """Names any list file or neighbouring folder that may hold a split which is not used."""
    root = folders[0].absolute()
    for other in split_names.counterparts(root):
        note_unused(other, f"give --dataset the folder {root.parent}")
    if root.name.lower() in _WRAPPERS:
        folders = [root.parent, *folders]
    nearby: list[Path] = []
    for folder in folders:
        nearby += sorted(folder.iterdir())
        for child in filter(_may_hold_lists, subfolders(folder)):
            nearby += sorted(map(Path, files_in(child)))
    lists = (file for file in nearby if file.suffix.lower() in _LISTS and not _hidden(file.name))
    files = [str(file) for file in lists if _names_a_split(file)]
    if files:
        note_unused(", ".join(files[:4]), "give --dataset a list file or a manifest")


def _may_hold_lists(folder: Path) -> bool:
    words = ("meta", "split", "list", "annot", "label", "set")
    return any(word in folder.name.lower() for word in words) and os.access(folder, os.R_OK)


def _names_a_split(file: Path) -> bool:
    """Whether the file's name suggests a split, or for a table its first line does."""
    if suggests_split(file.stem) or file.suffix.lower() not in (".csv", ".tsv"):
        return suggests_split(file.stem)
    with file.open(errors="replace") as lines:
        return suggests_split(lines.read(4096).replace("\0", "").partition("\n")[0])
