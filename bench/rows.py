"""How every benchmark writes its figures: as rows of a CSV file in bench/results.

A row starts with `date`, `processor`, `threads`, `torch` and `commit`, and the benchmark's own
columns follow. `NAME_spread` is the standard deviation of `NAME` over seeds. An empty cell was not
measured or not recorded. Rows are only added, so the last one of a case is the current one.
"""

import csv
import datetime
import re
import subprocess
from pathlib import Path

import torch

RESULTS = Path(__file__).parent / "results"


def processor(device: str = "cpu") -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    # A virtual machine's name may hide the generation, which the family and the model give.
    facts = dict(re.findall(r"(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    details = [f"{key} {facts[key]}" for key in ("cpu family", "model") if key in facts]
    capability = torch.backends.cpu.get_cpu_capability()
    return ", ".join([facts.get("model name", "a CPU"), *details, capability])


def commit() -> str:
    """The commit that is checked out. It is empty for a copy of the tree without git's files."""
    command = ["git", "rev-parse", "--short", "HEAD"]
    done = subprocess.run(command, cwd=RESULTS.parent, capture_output=True, text=True, check=False)
    return done.stdout.strip()


def append(file: Path, row: dict[str, object], device: str = "cpu") -> None:
    """Adds the row, after the machine's columns. It may give `threads` itself."""
    machine: dict[str, object] = {
        "date": datetime.date.today().isoformat(),
        "processor": processor(device),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "commit": commit(),
    }
    row = machine | row
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a+", newline="", encoding="utf-8") as stream:
        stream.seek(0)
        head = next(csv.reader(stream), None)
        if head not in (None, list(row)):
            raise ValueError(f"{file} has other columns than {', '.join(row)}: use a new file")
        stream.seek(0, 2)
        writer = csv.writer(stream, lineterminator="\n")
        if head is None:
            writer.writerow(row)
        writer.writerow(row.values())


class Table:
    """Prints each row as it comes, and adds it to bench/results/NAME.csv.

    Without a name it only prints, which suits the candidates of a tuning.
    """

    def __init__(self, name: str | None = None) -> None:
        self.file = RESULTS / f"{name}.csv" if name else None
        self.has_head = False

    def add(self, **row: object) -> None:
        if not self.has_head:
            print("| " + " | ".join(row) + " |\n|" + "---|" * len(row))
            self.has_head = True
        print("| " + " | ".join(map(str, row.values())) + " |", flush=True)
        if self.file:
            append(self.file, row)
