"""The time to import the library and to answer --help: medians over new processes."""

import statistics
import subprocess
import sys
import tempfile
import time

from bench.accuracy.study import print_head, print_row

_IMPORT = "import torch, timeit; print(timeit.timeit('import clkernels', number=1))"


def python(*arguments: str) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=True
        )
        return time.perf_counter() - start, done.stdout


if __name__ == "__main__":
    print_head("", "Seconds")
    imports = (float(python("-c", _IMPORT)[1]) for _ in range(5))
    print_row("`import clkernels`, after `import torch`", f"{statistics.median(imports):.2f}")
    for command in ("--help", "run --help", "run"):
        seconds = (python("-m", "cltrain", *command.split())[0] for _ in range(5))
        print_row(f"`clkernels {command}`", f"{statistics.median(seconds):.2f}")
