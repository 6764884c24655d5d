"""Times a sweep of 12 small runs one by one and with `--jobs 2`, and compares their weights.

python -m bench.runs.jobs [flags of clkernels run]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.rows import Table

SEEDS = ",".join(map(str, range(12)))
WAYS: dict[str, tuple[list[str], dict[str, str]]] = {
    "--jobs 2": (["--jobs", "2"], {}),
    "one by one, on all cores": ([], {}),
    "one by one, on one thread": ([], {"OMP_NUM_THREADS": "1"}),
}


def seconds_of(folder: Path, flags: list[str], variables: dict[str, str]) -> float:
    """The time of the whole command, with its start."""
    command = [sys.executable, "-m", "cltrain", "run", "--device", "cpu", "--seeds", SEEDS]
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | variables
    start = time.perf_counter()
    subprocess.run(
        [*command, "--out", str(folder), *flags],
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        check=True,
    )
    return time.perf_counter() - start


def weights_in(folder: Path) -> list[list[bytes]]:
    from cltrain.store import checkpoint

    states = (checkpoint.read(run)["learner"]["descent"] for run in sorted(folder.iterdir()))
    return [[tensor.numpy().tobytes() for tensor in state["model"].values()] for state in states]


def main(flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as root:
        folders = {name: Path(root, str(number)) for number, name in enumerate(WAYS)}
        times: list[float] = []
        table = Table("jobs")
        for name, (more, variables) in WAYS.items():
            times.append(seconds_of(folders[name], [*flags, *more], variables))
            ratio = f"{times[-1] / times[0]:.2f}"
            table.add(
                threads=variables.get("OMP_NUM_THREADS", ""),
                flags=" ".join(flags),
                way=name,
                seconds=f"{times[-1]:.1f}",
                ratio=ratio,
            )
        first, *others = map(weights_in, folders.values())
        for name, weights in zip(list(WAYS)[1:], others, strict=True):
            same = sum(ours == theirs for ours, theirs in zip(first, weights, strict=True))
            print(f"{name}: {same} of {len(first)} runs have the bits of --jobs 2")


if __name__ == "__main__":
    main(sys.argv[1:])
