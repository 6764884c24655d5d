"""CLS-ER, MIR and GDumb on MNIST, with their published settings. Nothing is tuned.

MIR's and GDumb's settings are those of their sweep files. `--only` keeps the settings whose name
has that text, and `--seeds` only the first so many seeds.
"""

import argparse
import itertools
import sys
from pathlib import Path

from bench.accuracy.study import Options, Study, figures
from bench.rows import Table
from cltrain.options.sweep_file import read_config
from cltrain.sweep.study import PlannedRun, plan_runs

PAPERS = Path(__file__).parents[2] / "papers"
# Class-IL / Task-IL, from the READMEs of CLS-ER and GDumb and from Avalanche's baselines.
PUBLISHED = {
    "preset=mnist-clser-500": "92.05 / 98.95",
    "method=mir,lr=0.05,method.candidates=50,replay_old_only=True": "87",
    "model=papers.networks:gdumb_100,buffer_size=300": "89.1",
    "model=papers.networks:gdumb_100,buffer_size=500": "90.2",
    "model=papers.networks:gdumb_400,buffer_size=500": "91.9",
    "model=papers.networks:gdumb_400,buffer_size=4400": "97.8",
}


def planned(part: str) -> list[PlannedRun]:
    sweep: Options = {"sweep": [{"preset": "mnist-clser-500"}], "seeds": list(range(5))}
    if part != "clser":
        sweep = read_config(PAPERS / f"mnist-{part}.yaml")
        del sweep["names"], sweep["table.metrics"]
    runs = plan_runs(sweep, {})
    assert isinstance(runs, list)
    return sorted(runs, key=lambda run: run.name)


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--only", default="")
    parser.add_argument("--seeds", type=int)
    given, sys.argv[1:] = parser.parse_known_args()
    study, table = Study(__doc__, ["clser", "mir", "gdumb"]), Table("online")
    for name, group in itertools.groupby(planned(study.part), lambda run: run.name):
        if given.only in name:
            runs = list(group)[: given.seeds]
            results = study.run(runs[0].options, [run.settings.config.seed for run in runs])
            row = figures(results)
            table.add(study=study.part, setting=name, **row, published=PUBLISHED.get(name, ""))


if __name__ == "__main__":
    main()
