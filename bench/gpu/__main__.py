"""Checks and measures a GPU, and writes one table, DIR/gpu.md.

Each step builds the kernels if need be, and ends within ten minutes. They run in the order of their
value. The exit code is 1 if a step fails, runs out of time, or skips a kernel.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from bench.gpu.table import FAILED, Table, checked

ROOT = Path(__file__).resolve().parents[2]
STEPS = [
    "check",
    "job",
    "bandwidth",
    "op-tests",
    "run-tests",
    "list-ops",
    "row-ops",
    "curvature",
    "tiles",
    "sanitizer",
]


def run(command: list[str], log: Path, seconds: float, **variables: str) -> str | None:
    """Returns what went wrong, or None. At the limit, the command's own children end with it."""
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
            return f"exit code {code}" if (code := process.wait(seconds)) else None
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds:.0f} s"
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


def main() -> int:
    parser = argparse.ArgumentParser("bench/gpu.sh", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "build/gpu", metavar="DIR")
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"Default: {' '.join(STEPS)}.")
    parser.add_argument(
        "--device", default="cuda", choices=["cuda", "cpu"], help="cpu is a small rehearsal."
    )
    parser.add_argument(
        "--dataset", default="made-up", help="For the job. Default: noise like CIFAR-100."
    )
    parser.add_argument(
        "--seconds", type=float, default=560, help="A step's limit, with the build."
    )
    arguments = parser.parse_intermixed_args()
    if unknown := [step for step in arguments.steps if step not in (*STEPS, "build")]:
        parser.error(f"there is no step {unknown[0]}: choose from {', '.join(STEPS)}")
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    dataset = Path(arguments.dataset)
    given = [str(folder), arguments.device, str(dataset.resolve() if dataset.exists() else dataset)]
    table, log, failed, built = Table(folder), folder / "log.txt", False, is_built()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for step in arguments.steps or STEPS:
        start = time.monotonic()
        table.start(step)
        if not built:  # a module that does not build shows in `check`, and the others still run
            build = [sys.executable, "setup.py", "build_ext", "--inplace"]
            architectures = "native" if arguments.device == "cuda" else "90"
            fault, built = run(build, log, arguments.seconds / 2, CUDAARCHS=architectures), True
            table.add(
                step, checked("The build", fault or f"{time.monotonic() - start:.0f} s", not fault)
            )
        work = [sys.executable, "-m", "bench.gpu.steps", step, *given]
        left = arguments.seconds - (time.monotonic() - start)
        if step != "build" and (fault := run(work, log, left)):
            table.add(step, checked("The step", f"{fault}; see {log.name}", False))
            print(*log.read_text("utf-8", "replace").splitlines()[-20:], sep="\n")
        passed = all(row.verdict != FAILED for row in table.steps()[step])
        failed |= not passed
        print(f"{step}: {'passed' if passed else FAILED} after {time.monotonic() - start:.0f} s")
    print(table.page.read_text("utf-8"))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
