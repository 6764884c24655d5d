"""A folder of images for each class, maybe within train and test folders."""

import os
import re
import warnings
from pathlib import Path

from cltrain.data.images import is_image
from cltrain.data.listing import PARTS, Entry, Listing, as_label
from cltrain.errors import InputError, Notice


def subfolders(folder: Path) -> list[Path]:
    """The folders directly in a folder, sorted and without hidden ones."""
    return sorted(
        child for child in folder.iterdir() if child.is_dir() and not _is_hidden(child.name)
    )


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def images_in(folder: Path) -> list[str]:
    """The image files at any depth, sorted so that the file system's order does not matter."""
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


def _holds_images(folder: Path) -> bool:
    return any(map(is_image, folder.iterdir()))


def by_class(folder: Path, part: str = "train") -> list[Entry]:
    """Lists the images of a folder that holds one subfolder for each class."""
    entries = []
    if subfolders(folder) and _holds_images(folder):
        _note(f"the images directly in {folder} have no class folder, so they are not used")
    for class_folder in subfolders(folder):
        if not (paths := images_in(class_folder)):
            _note(f"{class_folder} holds no images, so it is no class")
        entries += [Entry(path, as_label(class_folder.name), part) for path in paths]
    return entries


def parts_of(root: Path) -> dict[Path, str]:
    """The folders that are parts of a split, such as train and test, with the part of each.

    It is empty if the classes lie directly in the root, even if a class is called train.
    """
    named = {
        folder: PARTS[folder.name.lower()]
        for folder in subfolders(root)
        if folder.name.lower() in PARTS
    }
    # Names such as seg_train count only if all are so named: a class may be called freight_train.
    by_word = {
        folder: PARTS[word]
        for folder in subfolders(root)
        for word in re.findall("[a-z]+", folder.name.lower())
        if word in PARTS and subfolders(folder)
    }
    named = by_word if len(by_word) == len(subfolders(root)) else named
    train = next((folder for folder, part in named.items() if part == "train"), None)
    if train is None or not subfolders(train):
        if train is not None and len(named) == len(subfolders(root)):
            raise InputError(f"{train} needs a folder for each class, or else give a CSV manifest")
        return {}
    return named


def read(root: Path) -> Listing:
    """Lists the images of a folder with their classes and parts."""
    inside, parts = subfolders(root), parts_of(root)
    if len(inside) == 1 and subfolders(inside[0]) and not (parts or _holds_images(inside[0])):
        if not parts_of(inside[0]) and subfolders(inside[0])[1:]:
            _note(f"the folders in {inside[0]} are taken as the classes")
        return read(inside[0])  # an unpacked archive often adds one level
    for folder in inside if parts else []:
        if folder not in parts:
            _note(f"{folder} is called none of train, test and val, so it is not used")
        elif not subfolders(folder):
            _note(f"{folder} has no class folders, so it is not used")
    entries = [entry for pair in (parts or {root: "train"}).items() for entry in by_class(*pair)]
    if not entries:
        raise InputError(f"{root} needs a folder of images for each class")
    return Listing(entries)
