"""`clkernels report --pdf`: the table compiled on a page of its own size."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from cltrain.errors import InputError

_MOST_SECONDS = 120
_DOCUMENT = r"""\documentclass{article}
\begin{document}
\setbox0=\hbox{\input{table}}
\pdfpagewidth=\dimexpr\wd0+20pt\relax
\pdfpageheight=\dimexpr\ht0+\dp0+20pt\relax
\hoffset=\dimexpr10pt-1in\relax
\voffset=\hoffset
\shipout\box0
\end{document}
"""


def check_usable() -> None:
    """Refuses --pdf where there is no compiler."""
    if shutil.which("pdflatex") is None:
        raise InputError("--pdf needs pdflatex, which on Debian is in texlive-latex-base")


def compiled(tabular: str) -> bytes:
    """The PDF of a LaTeX `tabular`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "table.tex").write_text(tabular, "utf-8", errors="replace")
        Path(folder, "page.tex").write_text(_DOCUMENT)
        command = ["pdflatex", "-no-shell-escape", "-halt-on-error", "-interaction=nonstopmode"]
        try:
            done = subprocess.run(
                [*command, "page.tex"], cwd=folder, capture_output=True, timeout=_MOST_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise InputError(f"pdflatex did not run to its end: {error}") from error
        if done.returncode:
            lines = done.stdout.decode(errors="replace").splitlines()
            cause = next((line[2:] for line in lines if line.startswith("! ")), "it gave no cause")
            raise InputError(
                f"pdflatex cannot set the table ({cause}): rename with --name what it has no "
                "letters for, or leave --pdf out"
            )
        return Path(folder, "page.pdf").read_bytes()
