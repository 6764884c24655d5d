"""A folder of images for each class, maybe within train and test folders."""

import os
import re
import warnings
from pathlib import Path

from cltrain.data.images import is_image
from cltrain.data.listing import PARTS, Entry, Listing, as_label
from cltrain.errors import InputError, Notice


def subfolders(folder: Path) -> list[Path]:
    return sorted(own for own in folder.iterdir() if own.is_dir() and not _is_hidden(own.name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def images_in(folder: Path) -> list[str]:
    """At any depth, in an order that the file system does not change."""
    found, visited = [], set()
    for parent, children, files in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # a link may lead in a circle
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(name for name in children if not _is_hidden(name))
        found += [os.path.join(parent, name) for name in files if is_image(Path(name))]
    return sorted(found, key=as_label)


def _raise(error: OSError) -> None:
    raise InputError(f"cannot read {error.filename}: {error.strerror}") from error


def _note(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=3)


def _has_own_images(folder: Path) -> bool:
    return any(map(is_image, folder.iterdir()))


def by_class(folder: Path, part: str = "train") -> list[Entry]:
    entries = []
    if subfolders(folder) and _has_own_images(folder):
        _note(f"the images directly in {folder} have no class folder, so they are not used")
    for own in subfolders(folder):
        if not (paths := images_in(own)):
            _note(f"{own} holds no images, so it is no class")
        entries += [Entry(path, as_label(own.name), part) for path in paths]
    return entries


def parts_of(root: Path) -> dict[Path, str]:
    """Empty where the classes lie in the root itself. One of them may be called train."""
    named = {own: PARTS[own.name.lower()] for own in subfolders(root) if own.name.lower() in PARTS}
    # As in seg_train and seg_test. Only where all are, since a class may be called freight_train.
    by_word = {
        own: PARTS[word]
        for own in subfolders(root)
        for word in re.findall("[a-z]+", own.name.lower())
        if word in PARTS and subfolders(own)
    }
    named = by_word if len(by_word) == len(subfolders(root)) else named
    train = next((own for own, part in named.items() if part == "train"), None)
    if train is None or not subfolders(train):
        if train is not None and len(named) == len(subfolders(root)):
            raise InputError(f"{train} needs a folder for each class, or else give a CSV manifest")
        return {}
    return named


def read(root: Path) -> Listing:
    inside, parts = subfolders(root), parts_of(root)
    if len(inside) == 1 and subfolders(inside[0]) and not (parts or _has_own_images(inside[0])):
        if not parts_of(inside[0]) and subfolders(inside[0])[1:]:
            _note(f"the folders in {inside[0]} are taken as the classes")
        return read(inside[0])  # as an archive unpacks
    for folder in inside if parts else []:
        if folder not in parts:
            _note(f"{folder} is called none of train, test and val, so it is not used")
        elif not subfolders(folder):
            _note(f"{folder} has no class folders, so it is not used")
    entries = [own for pair in (parts or {root: "train"}).items() for own in by_class(*pair)]
    if not entries:
        raise InputError(f"{root} needs a folder of images for each class")
    return Listing(entries)
