"""Runs or resumes a sweep file, writes its report, and adds its rows to published.csv.

    python -m bench.accuracy.published papers/baselines/online-erace.yaml --dataset cifar100.npz

Any other flag is one of `clkernels run`, and is recorded with the rows. So that results come early,
start with `--seeds 0`, and then give more. `seconds` is the median time of one run's training, and
`command_seconds` that of this whole command, in which `new_runs` runs were trained.
"""

import argparse
import dataclasses
import shlex
import statistics
import sys
import time
from pathlib import Path

from bench.accuracy.study import figures
from bench.rows import Table
from cltrain import cli
from cltrain.cli.run import accept_options
from cltrain.options.sweep_file import read_config
from cltrain.report import comparing, published, tables
from cltrain.report.comparing import Group
from cltrain.sweep.study import Study, plan
from cltrain.sweep.sweeper import Sweep


def with_methods(study: Study, methods: list[str]) -> Study:
    return dataclasses.replace(
        study,
        runs=[run for run in study.runs if run.method in methods],
        searches=[search for search in study.searches if search.runs[0].method in methods],
    )


def cells(group: Group, baseline: Group) -> dict[str, object]:
    """A setting's figures, and its Class-IL beside the published one and the first setting's."""
    row = {"chosen": group.choice.chosen if group.choice else ""} | figures(group.outcomes)
    row["gain"] = "" if group is baseline else tables.paired(group, baseline, "class_il")
    row |= dict.fromkeys(["published", "published_spread", "difference", "in_spreads"], "")
    for gap in published.gaps(group):
        if gap.published.metric == "class-il":
            row |= {"published": gap.published.mean, "published_spread": gap.published.spread or ""}
            row["difference"] = f"{gap.difference:+.2f}"
            row["in_spreads"] = "" if gap.in_spreads is None else f"{gap.in_spreads:+.1f}"
    seconds = statistics.median(outcome["train_seconds"] for outcome in group.outcomes)
    return row | {"seconds": f"{seconds:.1f}"}


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("file", type=Path)
    parser.add_argument("--out", type=Path, default=None, help="Default: runs/NAME.")
    parser.add_argument("--methods", nargs="+", default=[], help="Only these methods' settings.")
    parser.add_argument("--record", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--seeds")
    parser.add_argument("--jobs")
    accept_options(parser, words)
    flags = vars(parser.parse_args(words))
    file, out, methods, records = map(flags.pop, ("file", "out", "methods", "record"))
    out = out or Path("runs", "-".join([file.stem, *methods]))
    study = plan(read_config(file), flags)
    if not isinstance(study, Study):
        parser.error(f"{file} holds one run, and no sweep")
    study = with_methods(study, methods) if methods else study

    start = time.time()
    code = Sweep(study, out, overwrite=False).run()
    new = sum(result.stat().st_mtime >= start for result in out.rglob("results.json"))
    command = {"command_seconds": f"{time.time() - start:.0f}", "new_runs": new}
    cli.main(["report", str(out)])

    if "dataset" in flags:
        flags["dataset"] = Path(flags["dataset"]).name
    typed = {key: ",".join(map(str, v)) if isinstance(v, list) else v for key, v in flags.items()}
    given = shlex.join(f"--{key.replace('_', '-')}={value}" for key, value in typed.items())
    settings = {out / run.folder: run.setting or run.method for run in study.runs}
    table = Table("published" if records else None)
    for part in comparing.gather([folder for folder in settings if folder.exists()], None):
        groups = sorted(part.groups, key=lambda group: group.position)
        for group in groups:
            setting = settings[next(iter(group.by_seed.values())).file.parent]
            row = {"sweep": file.stem, "flags": given, "setting": setting}
            table.add(**row, **cells(group, groups[0]), **command)
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
