"""ProNC, its rivals and its ablations on CIFAR-100. `tune` scores on a validation split only.

With the paper's settings, two epochs leave the class means far from their vertices, and features
after a ReLU, which are never negative, cannot reach them. ProNC had seven candidates, and the
other methods two or three. The plug-in raises Class-IL for all three hosts, but lowers Task-IL for
ER and DER++, which replay the small buffer at every step and may overfit it.
"""

import statistics
from typing import Any

from bench.accuracy.study import Options, Results, Study, diverged, figures
from bench.rows import Table

# Two epochs are too few for augmentation to pay.
SETTING = {"model": "convnet", "tasks": 10, "epochs": 2, "augment": False, "buffer_size": 200}


def method(name: str, lr: float = 0.03, **options: Any) -> Options:
    return SETTING | {"method": name, "lr": lr, "method_options": options}


def plugged(base: Options, **options: Any) -> Options:
    return base | {"add": "pronc", "add_options": {"pronc": options}}


EARLY: Options = {"features": "before-relu"}
LATE: Options = {"features": "head-input"}
CANDIDATES = [
    *(method("er", lr) for lr in (0.01, 0.03, 0.1)),
    *(method("pronc", align=a, distill=d, **LATE) for a, d in ((5, 5), (5, 50), (18, 170))),
    *(
        method("pronc", align=a, distill=d, **EARLY)
        for a, d in ((5, 50), (18, 170), (60, 170), (60, 600))
    ),
    *(method("icarl", lr) for lr in (0.3, 1.0, 3.0)),
    *(method("nct", align=a, distill=d, **EARLY) for a, d in ((18, 170), (60, 170), (60, 600))),
    *(method("derpp", lr, alpha=0.3) for lr in (0.03, 0.1)),
    *(plugged(method("er"), align=a, distill=d, **EARLY) for a, d in ((18, 170), (60, 600))),
    # The same steps as 60 and 600 take at a learning rate of 0.03.
    plugged(method("icarl", 1.0), align=1.8, distill=18, **EARLY),
]

# Each method's best candidate, by the sum of its two validation scores.
TUNED: Options = {"align": 60, "distill": 600, **EARLY}
ROWS = {
    "ER": method("er", 0.1),
    "DER++": method("derpp", 0.1, alpha=0.3),
    "iCaRL": method("icarl", 1.0),
    "NCT": method("nct", align=60, distill=170, **EARLY),
    "ProNC": method("pronc", **TUNED),
    "ER + ProNC": plugged(method("er"), **TUNED),
    "DER++ + ProNC": plugged(method("derpp", alpha=0.3), **TUNED),
    "iCaRL + ProNC": plugged(method("icarl", 1.0), align=1.8, distill=18, **EARLY),
    "ProNC, no buffer": method("pronc", **TUNED) | {"buffer_size": 0},
    "ProNC, no alignment": method("pronc", **TUNED | {"align": 0}),
    "ProNC, no distillation": method("pronc", **TUNED | {"distill": 0}),
    "ProNC, fixed ETF": method("pronc", **TUNED, etf="fixed"),
    "ProNC, linear classifier": method("pronc", **TUNED, classifier="linear"),
    "ProNC, the paper's weights and features": method("pronc", align=18, distill=170, **LATE),
}


def label(options: Options) -> str:
    given = options["method_options"] | options.get("add_options", {}).get("pronc", {})
    values = ", ".join(f"{name} {value}" for name, value in ({"lr": options["lr"]} | given).items())
    return f"{options['method']}{' + pronc' * ('add' in options)}: {values}"


def final_collapse(runs: list[Results], measure: str) -> str:
    values: list[Any] = (
        [run["collapse"][-1][measure] for run in runs] if not diverged(runs) else [None]
    )
    return "" if None in values else f"{statistics.fmean(values):.2f}"


if __name__ == "__main__":
    study = Study(__doc__, ["tune", "test"])
    table = Table("pronc" if study.part == "test" else None)
    for name, options in (
        {label(c): c for c in CANDIDATES} if study.part == "tune" else ROWS
    ).items():
        if study.part == "tune":
            runs = study.run(options | {"validation": 0.1}, [100])
        else:
            runs = study.run(options, range(3))
        collapse = {
            key: final_collapse(runs, key) for key in ("within_class_spread", "etf_distance")
        }
        table.add(method=name, **figures(runs), **collapse)
