"""`clkernels report`."""

from pathlib import Path

from cltrain.output import display
from cltrain.report import page, runs


def main(folders: list[str], out: str | None = None, baseline: str | None = None) -> int:
    """Writes one page that compares the runs in the folders."""
    paths = [Path(folder).expanduser() for folder in folders]
    comparison = runs.gather(paths, baseline)
    first = paths[0] if paths[0].is_dir() else paths[0].parent
    file = page.write(comparison, Path(out) if out else first / "report")
    console = display.console()
    for path, cause in comparison.left_out:
        console.print(f"Left out {path}: {cause}", soft_wrap=True)
    console.print(f"Wrote {file}", soft_wrap=True)
    return 0
