"""Which step runs each benchmark file. A file that is not named here goes to `row-ops`."""

import importlib.util
from pathlib import Path

BENCH = Path(__file__).resolve().parents[1]
STEP_OF = {
    **{
        f"ops/bench_{name}.py": "list-ops"
        for name in ("ascent", "batch", "dots", "penalty", "reservoir", "squares")
    },
    "cltrain/bench_steps.py": "curvature",
    "curvature/bench_diagonal.py": "curvature",
    "curvature/bench_kfac.py": "curvature",
    "ops/bench_gradient_squares.py": "curvature",
    "ops/bench_kfac.py": "curvature",
}
CPU_ONLY = "ops/bench_conv.py", "ops/bench_linear.py"
NEEDED_PACKAGE = {"curvature/bench_kfac.py": "curvlinops"}


def files_of(step: str) -> list[str]:
    """Their paths within bench/."""
    found = (file.relative_to(BENCH).as_posix() for file in BENCH.rglob("bench_*.py"))
    return sorted(file for file in found if STEP_OF.get(file, "row-ops") == step)


def why_left_out(file: str) -> str | None:
    if file in CPU_ONLY:
        return "on a GPU this op is torch's"
    if (package := NEEDED_PACKAGE.get(file)) and importlib.util.find_spec(package) is None:
        return f"it needs {package}"
    return None
