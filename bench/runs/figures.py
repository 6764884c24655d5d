"""A comparison's figures over its rounds, as a printed table and as rows of a CSV file."""

import csv
import datetime
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench.runs.protocol import Outcome

HEAD = "Code", "Training s", "Range", "÷ ours", "Whole s", "÷ ours", "Steps", "Class-IL", "Peak MiB"


class Figures(NamedTuple):
    """One contender's. A time is the median over rounds, and so is its ratio to ours."""

    code: str
    train_seconds: float
    train_least: float
    train_most: float
    train_ratio: float
    run_seconds: float | None
    run_ratio: float | None
    steps: int
    class_il: float | None
    class_il_spread: float | None
    """The standard deviation over the rounds' seeds."""
    peak_mib: int

    @classmethod
    def of(
        cls, code: str, own: Sequence[Outcome], ours: Sequence[Outcome], peak: float
    ) -> "Figures":
        def medians(field: str) -> tuple[Any, Any]:
            times, bases = ([getattr(one, field) for one in side] for side in (own, ours))
            if None in times:
                return None, None
            ratios = (time / base for time, base in zip(times, bases, strict=True))
            return statistics.median(times), statistics.median(ratios)

        seconds, ratio = medians("train_seconds")
        times = [one.train_seconds for one in own]
        scores = [one.accuracy for one in own if one.accuracy is not None]
        return cls(
            code,
            seconds,
            min(times),
            max(times),
            ratio,
            *medians("run_seconds"),
            own[0].steps,
            statistics.fmean(scores) if scores else None,
            statistics.stdev(scores) if scores[1:] else None,
            round(peak),
        )

    def cells(self) -> list[object]:
        """Those under `HEAD`."""
        seconds, least, most, *others = ("" if x is None else f"{x:.2f}" for x in self[1:7])
        score = " ± ".join(
            f"{x:.1f}" for x in (self.class_il, self.class_il_spread) if x is not None
        )
        return [self.code, seconds, f"{least}–{most}", *others, self.steps, score, self.peak_mib]


def processor(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    # A virtual machine's name may hide the generation, which the family and the model give.
    facts = dict(re.findall(r"(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    details = [f"{key} {facts[key]}" for key in ("cpu family", "model") if key in facts]
    capability = torch.backends.cpu.get_cpu_capability()
    return ", ".join([facts.get("model name", "a CPU"), *details, capability])


def append(file: Path, setting: dict[str, Any], figures: Sequence[Figures]) -> None:
    """Adds a row for each contender, with the setting's columns before its figures."""
    setting = {"date": datetime.date.today().isoformat()} | setting
    columns = [*setting, *Figures._fields]
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a+", newline="", encoding="utf-8") as stream:
        stream.seek(0)
        head = next(csv.reader(stream), None)
        if head not in (None, columns):
            raise ValueError(f"{file} has other columns: give --results a new file")
        stream.seek(0, 2)
        writer = csv.writer(stream, lineterminator="\n")
        if head is None:
            writer.writerow(columns)
        for own in figures:
            rounded = (round(x, 3) if isinstance(x, float) else x for x in own)
            writer.writerow([*setting.values(), *rounded])
