"""`clkernels predict`: a line for each sample, with a tab between its name and its class."""

import argparse
import csv
import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cltrain.errors import InputError, notify
from cltrain.options import fields
from cltrain.options.fields import Count
from cltrain.options.run import Unit

_UNKNOWN = "unknown"


@dataclass(frozen=True)
class _Options:
    top_k: Count | None = None
    min_confidence: Unit | None = None
    min_probability: Unit | None = None


def add_flags(parser: argparse.ArgumentParser, _words: list[str]) -> None:
    parser.add_argument("folder", metavar="DIR", help="The run's --out, or a checkpoint file.")
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="Images, folders, .npy or .npz; or texts, in .txt, CSV or JSONL files.",
    )
    parser.add_argument(
        "--text", action="extend", nargs="+", metavar="TEXT", help="Texts, each in quotes."
    )
    parser.add_argument("--text-column", metavar="X", help="The heading of a table's texts.")
    parser.add_argument("--device", metavar="X", help="Default: a GPU, if any.")
    parser.add_argument("--top-k", metavar="K", help="Show K classes, with their probabilities.")
    parser.add_argument(
        "--min-confidence",
        metavar="P",
        help='Answer "unknown" far from the known classes: try 0.8.',
    )
    parser.add_argument(
        "--min-probability", metavar="P", help='Answer "unknown" below this probability.'
    )
    parser.add_argument(
        "--classes", metavar="A,B", help="For SigLIP or CLIP: more classes, by their names alone."
    )
    parser.add_argument("--method", metavar="X", help="Where the run's own method lies now.")
    parser.add_argument("--add", metavar="X", help="Where the run's own plug-ins lie now.")


def main(
    folder: str,
    files: Sequence[str] = (),
    text: Sequence[str] = (),
    text_column: str | None = None,
    classes: str = "",
    **flags: Any,
) -> int:
    """Classifies the samples of each file with a trained run."""
    from cltrain.data.read import folders, unlabelled
    from cltrain.data.read.texts import files as text_files
    from cltrain.data.read.texts.tables import Columns
    from cltrain.deploy import trained

    if not (files or text):
        raise InputError("give the files to predict, or a --text")
    own = {name: flags.pop(name) for name in vars(_Options()) if name in flags}
    options, run = fields.build(_Options, own), trained.load(folder, **flags)
    run.add_classes(classes)
    if (options.min_confidence or options.min_probability) and _UNKNOWN in run.class_names:
        notify(f"one of the run's classes is called {_UNKNOWN} too")
    lines = csv.writer(sys.stdout, delimiter="\t", lineterminator="\n")
    paths = [Path(file).expanduser() for file in files]
    if (form := run.classifier.form).tokenizer is not None:
        named = [(" ".join(one.split()), one) for one in text]
        for path in paths:
            columns = Columns(text_column, usual=run.text_column)
            named += text_files.unlabelled(path, columns, whole_files=form.whole_files).items()
        answers = _answers(run, [one for _, one in named], options)
        pairs = zip(named, answers, strict=True)
        lines.writerows([folders.as_label(name), *answer] for (name, _), answer in pairs)
        return 0
    if text or text_column:
        raise InputError(f"{folder} has learned from {form}, and reads no texts")
    is_array = {path: path.suffix.lower() in unlabelled.ARRAY_SUFFIXES for path in paths}
    for arrays, group in itertools.groupby(paths, is_array.get):
        if not arrays:
            names: list[str] = []
            for path in group:
                if not (found := folders.samples_in(path) if path.is_dir() else [str(path)]):
                    raise InputError(f"{path} holds no images")
                names += found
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


def _answers(run: Any, inputs: Any, options: _Options) -> list[list[str]]:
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
