"""`clkernels predict`: a line for each sample, with a tab between its name and its class."""

import csv
import itertools
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cltrain.data.read import folders, unlabelled
from cltrain.deploy import trained
from cltrain.errors import InputError, Notice
from cltrain.options import fields
from cltrain.options.fields import Count
from cltrain.options.run import Unit

_UNKNOWN = "unknown"


@dataclass(frozen=True)
class _Options:
    top_k: Count | None = None
    min_confidence: Unit | None = None
    min_probability: Unit | None = None


def main(
    folder: str,
    files: list[str],
    device: str = "auto",
    top_k: str | None = None,
    min_confidence: str | None = None,
    min_probability: str | None = None,
    **classes: str | None,
) -> int:
    """Classifies the samples of each file with a trained run."""
    least = {"min_confidence": min_confidence, "min_probability": min_probability}
    options = fields.build(_Options, {"top_k": top_k} | least)
    run = trained.load(folder, device=device, **classes)  # type: ignore[arg-type]
    if (options.min_confidence or options.min_probability) and _UNKNOWN in run.class_names:
        warnings.warn(f"one of the run's classes is called {_UNKNOWN} too", Notice, stacklevel=2)
    lines = csv.writer(sys.stdout, delimiter="\t", lineterminator="\n")
    paths = [Path(file).expanduser() for file in files]
    for arrays, group in itertools.groupby(paths, _holds_arrays):
        if not arrays:
            names = [name for path in group for name in _images(path)]
            for name, answer in zip(names, _answers(run, names, options), strict=True):
                lines.writerow([folders.as_label(name), *answer])
            continue
        for path in group:
            array = unlabelled.read_array(path)
            try:
                answers = _answers(run, array, options)
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
            lines.writerows([f"{path}[{row}]", *answer] for row, answer in enumerate(answers))
    return 0


def _answers(run: trained.Trained, inputs: Any, options: _Options) -> list[list[str]]:
    """For each sample its class, or with --top-k, the best classes, each with its probability."""
    if options == _Options():
        return [[name] for name in run.predict(inputs)]
    scores, confidence = run.predict_with_confidence(inputs)
    best = scores.topk(min(options.top_k or 1, len(run.class_names)))
    is_known = confidence >= (options.min_confidence or 0)
    is_known &= best.values[:, 0] >= (options.min_probability or 0)
    answers = []
    for probabilities, numbers, known in zip(
        best.values.tolist(), best.indices.tolist(), is_known.tolist(), strict=True
    ):
        names = [run.class_names[number] for number in numbers]
        if not known:
            answers.append([_UNKNOWN])
        elif options.top_k is None:
            answers.append(names)
        else:
            pairs = zip(names, (f"{p:.4f}" for p in probabilities), strict=True)
            answers.append(list(itertools.chain(*pairs)))
    return answers


def _holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in unlabelled.ARRAY_SUFFIXES


def _images(path: Path) -> list[str]:
    if not (found := folders.images_in(path) if path.is_dir() else [str(path)]):
        raise InputError(f"{path} holds no images")
    return found
