"""Checks and measures a GPU, and writes one table, DIR/gpu.md.

It builds the kernels if need be, prints each row as it comes, and ends within ten minutes. The exit
code is 1 if a step fails, runs out of time, or skips a kernel.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from bench.gpu.table import FAILED, Row, Table, checked

ROOT = Path(__file__).resolve().parents[2]
# The steps are in the order of their value. These are meant to fit into one command together.
FIRST_STEPS = ["check", "runs", "job", "bandwidth"]
STEPS = [
    *FIRST_STEPS,
    "kernels",
    "pipeline",
    "op-tests",
    "run-tests",
    "more-runs",
    "list-ops",
    "row-ops",
    "curvature",
    "tiles",
    "sanitizer",
]
SECONDS = {"cuda": 560, "cpu": 3600}
# Any step but the last gets this share of the time that is left, so one that hangs leaves some.
SHARE = 2 / 3


def run(
    command: list[str], log: Path, seconds: float, show: Callable[[], None], **variables: str
) -> str | None:
    """Returns what went wrong, or None. At the limit, the command's own children end with it."""
    end = time.monotonic() + seconds
    with log.open("a", encoding="utf-8") as file:
        print(f"=== {' '.join(command[1:])}", file=file, flush=True)
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | variables,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
        try:
            while (left := end - time.monotonic()) > 0:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return f"exit code {code}" if (code := process.wait(min(left, 0.5))) else None
                show()
            return f"stopped after {max(seconds, 0):.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def is_built() -> bool:
    newest = max(file.stat().st_mtime for file in ROOT.glob("csrc/**/*.*"))
    return all(
        any(file.stat().st_mtime >= newest for file in ROOT.glob(f"clkernels/{module}.*.so"))
        for module in (["_cpu", "_cuda"] if shutil.which("nvcc") else ["_cpu"])
    )


def parsed_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/gpu.sh", description=__doc__)
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=os.environ.get("OUT") or ROOT / "build/gpu",
        metavar="DIR",
        help="Default: $OUT, or else build/gpu.",
    )
    parser.add_argument(
        "steps",
        nargs="*",
        metavar="STEP",
        help=f"Of {' '.join(STEPS)}. Default: up to {FIRST_STEPS[-1]}, or in a rehearsal, all.",
    )
    parser.add_argument(
        "--device", default="cuda", choices=SECONDS, help="cpu is a small rehearsal."
    )
    parser.add_argument(
        "--dataset",
        default="made-up",
        help="CIFAR-100 as an npz file, for the whole runs. Default: noise like it.",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        help=f"The whole command's limit, with the build. Default: {SECONDS['cuda']} on a GPU.",
    )
    arguments = parser.parse_intermixed_args()
    if unknown := [step for step in arguments.steps if step not in (*STEPS, "build")]:
        parser.error(f"there is no step {unknown[0]}: choose from {', '.join(STEPS)}")
    if arguments.dataset != "made-up":
        if not Path(arguments.dataset).is_file():
            parser.error(f"there is no file {arguments.dataset}")
        arguments.dataset = str(Path(arguments.dataset).resolve())
    arguments.steps = arguments.steps or (FIRST_STEPS if arguments.device == "cuda" else STEPS)
    arguments.seconds = arguments.seconds or SECONDS[arguments.device]
    return arguments


def printer(table: Table, step: str) -> Callable[[], None]:
    """Each call of it prints the step's rows that are new."""
    printed: list[Row] = []

    def show() -> None:
        for row in table.steps()[step][len(printed) :]:
            print(row.line(step), flush=True)
            printed.append(row)

    return show


def main() -> int:
    arguments = parsed_arguments()
    end, folder = time.monotonic() + arguments.seconds, arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    given = [str(folder), arguments.device, arguments.dataset]
    table, log, failed, built = Table(folder), folder / "log.txt", False, is_built()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for number, step in enumerate(arguments.steps, 1):
        start, show = time.monotonic(), printer(table, step)
        table.start(step)
        if not built:  # a module that does not build shows in `check`, and the others still run
            build = [sys.executable, "setup.py", "build_ext", "--inplace"]
            architectures = "native" if arguments.device == "cuda" else "90"
            fault = run(build, log, arguments.seconds / 2, show, CUDAARCHS=architectures)
            built, took = True, f"{time.monotonic() - start:.0f} s"
            table.add(step, checked("The build", fault or took, not fault))
        work = [sys.executable, "-m", "bench.gpu.steps", step, *given]
        limit = (end - time.monotonic()) * (1 if number == len(arguments.steps) else SHARE)
        if step != "build" and (fault := run(work, log, limit, show)):
            table.add(step, checked("The step", f"{fault}; see {log.name}", False))
            print(*log.read_text("utf-8", "replace").splitlines()[-20:], sep="\n")
        show()
        passed = all(row.verdict != FAILED for row in table.steps()[step])
        failed |= not passed
        print(f"{step}: {'passed' if passed else FAILED} after {time.monotonic() - start:.0f} s")
    print(f"The table is in {table.page}.")
    if left := [step for step in STEPS if step not in table.steps()]:
        print(f"Not run yet, and one or two fit into a command: {' '.join(left)}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
