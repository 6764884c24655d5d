"""A folder of images for each class, maybe within train and test folders."""

import os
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


def by_class(folder: Path, part: str = "train") -> list[Entry]:
    entries = []
    for own in subfolders(folder):
        if not (paths := images_in(own)):
            warnings.warn(f"{own} holds no images, so it is no class", Notice, stacklevel=2)
        entries += [Entry(path, as_label(own.name), part) for path in paths]
    return entries


def parts_of(root: Path) -> dict[Path, str]:
    """Empty where the classes lie in the root itself. One of them may be called train."""
    named = {own: PARTS[own.name.lower()] for own in subfolders(root) if own.name.lower() in PARTS}
    train = next((own for own, part in named.items() if part == "train"), None)
    if train is None or not subfolders(train):
        if train is not None and len(named) == len(subfolders(root)):
            raise InputError(f"{train} needs a folder for each class, or else give a CSV manifest")
        return {}
    return named


def read(root: Path) -> Listing:
    if len(inside := subfolders(root)) == 1 and subfolders(inside[0]) and not parts_of(root):
        return read(inside[0])  # as an archive unpacks
    parts = parts_of(root) or {root: "train"}
    entries = [entry for folder, part in parts.items() for entry in by_class(folder, part)]
    for folder in parts.keys() - {root}:
        if not subfolders(folder):
            warnings.warn(f"{folder} has no class folders, so it is not used", Notice, stacklevel=2)
    if not entries:
        raise InputError(f"{root} needs a folder of images for each class")
    return Listing(entries)
