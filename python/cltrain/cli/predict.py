"""`clkernels predict`: a line for each sample, with a tab between its name and its class."""

import csv
import itertools
import sys
from pathlib import Path

from cltrain import trained
from cltrain.data import folders, unlabelled
from cltrain.errors import InputError


def main(folder: str, files: list[str], device: str = "auto", **classes: str | None) -> int:
    """Classifies the samples of each file with a trained run."""
    run = trained.load(folder, device=device, **classes)  # type: ignore[arg-type]
    lines = csv.writer(sys.stdout, delimiter="\t", lineterminator="\n")
    paths = [Path(file).expanduser() for file in files]
    for arrays, group in itertools.groupby(paths, _holds_arrays):
        if not arrays:
            names = [name for path in group for name in _images(path)]
            lines.writerows(zip(map(folders.as_label, names), run.predict(names), strict=True))
            continue
        for path in group:
            array = unlabelled.read_array(path)
            try:
                classes = run.predict(array)
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
            lines.writerows((f"{path}[{row}]", name) for row, name in enumerate(classes))
    return 0


def _holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in unlabelled.ARRAY_SUFFIXES


def _images(path: Path) -> list[str]:
    if not (found := folders.images_in(path) if path.is_dir() else [str(path)]):
        raise InputError(f"{path} holds no images")
    return found
