"""`clkernels export`."""

import argparse
from pathlib import Path

from cltrain.progress import display


def add_flags(parser: argparse.ArgumentParser, _words: list[str]) -> None:
    parser.add_argument("folder", metavar="DIR", help="The run's --out, or a checkpoint file.")
    parser.add_argument("file", metavar="FILE", help="Its ending chooses the format.")
    parser.add_argument("--overwrite", action="store_true", help="Replace FILE.")
    parser.add_argument("--confidence", action="store_true", help="Also return the confidence.")
    parser.add_argument(
        "--classes", metavar="A,B", help="For SigLIP or CLIP: more classes, by their names alone."
    )
    parser.add_argument("--method", metavar="X", help="Where the run's own method lies now.")
    parser.add_argument("--add", metavar="X", help="Where the run's own plug-ins lie now.")


def main(
    folder: str,
    file: str,
    overwrite: bool = False,
    confidence: bool = False,
    classes: str = "",
    **places: str | None,
) -> int:
    """Writes a run's classifier, and says what it takes."""
    from cltrain.deploy import trained
    from cltrain.deploy.classifier import check_export_target, export, tokenizer_beside

    target = Path(file).expanduser()
    check_export_target(target, overwrite=overwrite)
    run = trained.load(folder, device="cpu", **places)  # type: ignore[arg-type]
    run.add_classes(classes)
    classifier = run.classifier
    export(classifier, target, confidence=confidence, overwrite=overwrite)
    example = classifier.example()
    shape = ", ".join(map(str, example.shape[1:]))
    source = ""
    if classifier.form.tokenizer is not None:
        shape, source = "tokens", f" from the tokenizer {tokenizer_beside(target)}"
    more = " and the confidence [N]" if confidence else ""
    display.console().print(
        f"Wrote {target}. It takes {str(example.dtype).removeprefix('torch.')} [N, {shape}]"
        f"{source}, and returns probabilities [N, {len(classifier.class_names)}]{more}.",
        soft_wrap=True,
    )
    return 0
