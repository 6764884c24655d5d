"""`clkernels export`."""

from pathlib import Path

from cltrain import exporting, trained
from cltrain.output import display


def main(folder: str, file: str, overwrite: bool = False, **classes: str | None) -> int:
    """Writes a run's classifier, and says what it takes."""
    target = Path(file).expanduser()
    exporting.check_target(target, overwrite=overwrite)
    classifier = trained.load(folder, device="cpu", **classes).classifier  # type: ignore[arg-type]
    exporting.write(classifier, target)
    example = classifier.example()
    shape = ", ".join(map(str, example.shape[1:]))
    display.console().print(
        f"Wrote {target}. It takes {str(example.dtype).removeprefix('torch.')} [N, {shape}], and "
        f"returns probabilities [N, {len(classifier.class_names)}].",
        soft_wrap=True,
    )
    return 0
