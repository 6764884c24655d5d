"""`clkernels export`."""

from pathlib import Path

from cltrain.deploy import exporting, trained
from cltrain.progress import display


def main(
    folder: str, file: str, overwrite: bool = False, confidence: bool = False, **classes: str | None
) -> int:
    """Writes a run's classifier, and says what it takes."""
    target = Path(file).expanduser()
    exporting.check_target(target, overwrite=overwrite)
    classifier = trained.load(folder, device="cpu", **classes).classifier  # type: ignore[arg-type]
    exporting.write(classifier, target, confidence=confidence)
    example = classifier.example()
    shape = ", ".join(map(str, example.shape[1:]))
    more = " and the confidence [N]" if confidence else ""
    display.console().print(
        f"Wrote {target}. It takes {str(example.dtype).removeprefix('torch.')} [N, {shape}], and "
        f"returns probabilities [N, {len(classifier.class_names)}]{more}.",
        soft_wrap=True,
    )
    return 0
