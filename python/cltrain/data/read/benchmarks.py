"""The published image benchmarks, in the folder layouts that they are handed out in."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cltrain.data.read import folders, manifest
from cltrain.data.read.image_list import ImageList
from cltrain.data.read.sample_list import Entry
from cltrain.errors import InputError, notify
from cltrain.options.text import read_text

_ANNOTATIONS = "val_annotations.txt"
_DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")


def _pairs(file: Path, separator: str | None = None, *, prose: bool = False) -> list[list[str]]:
    """The cells of each line. Unless the file is `prose`, each line must have two or more."""
    try:
        lines = read_text(file).splitlines() if file.is_file() else []
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    rows = [line.strip().split(separator) for line in lines]
    if not prose and (short := [n for n, cells in enumerate(rows, 1) if len(cells) == 1]):
        raise InputError(f"line {short[0]} of {file} needs a path and a label")
    return [cells for cells in rows if len(cells) > 1]


def _in_words(entries: list[Entry], words: dict[str, str]) -> ImageList:
    """Names the classes by WordNet's words, in the order of their codes.

    Where two classes share a word, their codes are added to tell them apart.
    """
    names = {label: words[label] for label in {entry.label for entry in entries} & words.keys()}
    shared = [word for word in set(names.values()) if list(names.values()).count(word) > 1]
    return ImageList(
        entries, {k: f"{word} ({k})" if word in shared else word for k, word in names.items()}
    )


def _tiny_imagenet(root: Path) -> ImageList:
    """Scores on the validation images, as the field does, since the test images have no labels."""
    if (root / _ANNOTATIONS).is_file():  # The folder val/ was given alone.
        return ImageList(_annotated(root, "train"))
    lines = _pairs(root / "words.txt", "\t", prose=True)
    words = {code: text.split(",")[0] for code, text, *_ in lines}
    return _in_words(folders.by_class(root / "train") + _annotated(root / "val", "test"), words)


def _annotated(folder: Path, part: str) -> list[Entry]:
    """Tiny-ImageNet's validation images, of which a script may have sorted some into folders."""
    paths = {Path(path).name: path for path in folders.samples_in(folder)}
    if not any(Path(path).parent == folder / "images" for path in paths.values()):
        return folders.by_class(folder, part)
    if not (listed := _pairs(folder / _ANNOTATIONS)):
        raise InputError(f"{folder / 'images'} needs the {_ANNOTATIONS} that comes beside it")
    if unlisted := sorted(paths.keys() - {name for name, *_ in listed}):
        notify(f"{len(unlisted)} images, such as {unlisted[0]}, are not in {_ANNOTATIONS}")
    return [
        Entry(paths.get(name, str(folder / "images" / name)), label, part)
        for name, label, *_ in listed
    ]


def _mini_imagenet(root: Path) -> ImageList:
    """Pools the three parts, which differ in their classes, and holds out 100 of 600 images."""
    if (root / "images").is_dir() and (tables := sorted(root.glob("*.csv"))):
        entries = [
            entry for table in tables for entry in manifest.read(table, root / "images").entries
        ]
    elif (root / "images").is_dir() and not folders.subfolders(root / "images"):
        entries = [Entry(path, Path(path).name[:9]) for path in folders.samples_in(root / "images")]
    else:
        entries = folders.entries_in(root)
    trained = {entry.label for entry in entries if entry.part == "train"}
    if all(entry.label in trained for entry in entries):
        return ImageList(sorted(entries), held_out=1 / 6)
    return ImageList(sorted(entry._replace(part="train") for entry in entries), held_out=1 / 6)


def _imagenet_r(root: Path) -> ImageList:
    """Takes the class names from README.txt."""
    words = {code: word for code, word, *_ in _pairs(root / "README.txt", prose=True)}
    return _in_words(folders.entries_in(root), words)


def _domainnet(root: Path) -> ImageList:
    """Pools the classes of all the domains that are present."""
    entries = []
    for domain in filter(lambda name: (root / name).is_dir(), _DOMAINS):
        lists = {part: _pairs(root / f"{domain}_{part}.txt") for part in ("train", "test")}
        if any(lists.values()) and not all(lists.values()):
            raise InputError(
                f"{root} needs both {domain}_train.txt and {domain}_test.txt, or neither"
            )
        if not lists["train"] and any(root.glob("*_test.txt")):
            raise InputError(f"{root} has the lists of other domains, but no {domain}_train.txt")
        for part, listed in lists.items():
            paths = (root / " ".join(cells[:-1]) for cells in listed)
            entries += [Entry(str(path), path.parent.name, part) for path in paths]
        if not lists["train"]:
            entries += folders.by_class(root / domain)
    return ImageList(entries)


class Benchmark(NamedTuple):
    """How to recognise and read one published benchmark."""

    read: Callable[[Path], ImageList]
    folder: str
    """The name that its folder is handed out under. The benchmark's own name serves too."""
    is_in: Callable[[Path], bool]
    """Whether a folder of any name has its layout."""


BENCHMARKS = {
    "tiny-imagenet": Benchmark(
        _tiny_imagenet,
        "tiny-imagenet-200",
        lambda root: any(
            (root / name).is_file() for name in ("wnids.txt", f"val/{_ANNOTATIONS}", _ANNOTATIONS)
        ),
    ),
    "mini-imagenet": Benchmark(
        _mini_imagenet,
        "mini-imagenet",
        lambda root: (root / "train.csv").is_file() and any(root.glob("images/n[0-9]*.jpg")),
    ),
    "imagenet-r": Benchmark(
        _imagenet_r,
        "imagenet-r",
        lambda root: (root / "README.txt").is_file() and any(root.glob("n" + 8 * "[0-9]")),
    ),
    "domainnet": Benchmark(
        _domainnet,
        "domainnet",
        lambda root: any((root / f"{domain}_train.txt").is_file() for domain in _DOMAINS),
    ),
}


def squeezed(name: str) -> str:
    """The name in lower case and without separators, so that its spellings compare equal."""
    return name.lower().replace("-", "").replace("_", "")


def locate(name: str, data_dir: Path) -> Path | None:
    """The benchmark's folder, which is `data_dir` or lies in it, or None if it is not there."""
    benchmark, inside = BENCHMARKS[name], folders.subfolders(data_dir) if data_dir.is_dir() else []
    names = squeezed(name), squeezed(benchmark.folder)
    for folder in inside:
        if squeezed(folder.name) in names:
            return locate(name, folder)
    named = squeezed(data_dir.name) in names
    return data_dir if inside and (named or benchmark.is_in(data_dir)) else None
