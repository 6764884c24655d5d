"""`clkernels run`."""

import itertools
import time
from pathlib import Path
from typing import Any

from cltrain.config import resolve
from cltrain.errors import DivergedError


def main(out: str | None = None, overwrite: bool = False, **given: Any) -> int:
    settings = resolve(given)
    # Only now, so that a mistyped option is answered at once.
    from cltrain import display, runner

    folder = Path(out) if out else _new_folder(settings.config.method)
    try:
        results = runner.execute(settings, out=folder, overwrite=overwrite, progress=True)
    except DivergedError as error:
        display.show_results(error.results, folder)
        raise
    display.show_results(results, folder)
    return 0


def _new_folder(method: str) -> Path:
    stem = f"{method}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(folder for name in names if not (folder := Path("runs", name)).exists())
