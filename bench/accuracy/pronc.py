"""ProNC, its rivals and its ablations on CIFAR-100. `tune` scores on a validation split only."""

import statistics

from bench.accuracy.study import Study, diverged, print_head, print_row, scores

# Two epochs are too few for augmentation to pay.
SETTING = {"model": "convnet", "tasks": 10, "epochs": 2, "augment": False, "buffer_size": 200}


def method(name, lr=0.03, **options):
    return SETTING | {"method": name, "lr": lr, "method_options": options}


def plugged(base, **options):
    return base | {"add": "pronc", "add_options": {"pronc": options}}


CANDIDATES = {
    "ER, lr 0.03": method("er"),
    "ProNC 5 / 5": method("pronc", align=5, distill=5),
    "ProNC 18 / 170": method("pronc", align=18, distill=170),
    "ProNC 5 / 50": method("pronc", align=5, distill=50),
    "ProNC 5 / 50, before the ReLU": method("pronc", align=5, distill=50, features="before-relu"),
    "ER, lr 0.01": method("er", 0.01),
    "iCaRL, lr 0.3": method("icarl", 0.3),
    "iCaRL, lr 1": method("icarl", 1.0),
    "NCT 5 / 5": method("nct", align=5, distill=5),
    "NCT 5 / 50": method("nct", align=5, distill=50),
}
ROWS = {}


def final_collapse(runs, measure):
    values = [run["collapse"][-1][measure] for run in runs] if not diverged(runs) else [None]
    return "" if None in values else f"{statistics.fmean(values):.2f}"


if __name__ == "__main__":
    study = Study(__doc__, ["tune", "test"])
    measures = {"Spread": "within_class_spread", "From the ETF": "etf_distance"}
    print_head("Method", "Class-IL", "Task-IL", *measures)
    for name, options in (CANDIDATES if study.part == "tune" else ROWS).items():
        if study.part == "tune":
            runs = study.run(options | {"validation": 0.1}, [100])
        else:
            runs = study.run(options, range(3))
        print_row(name, *scores(runs), *(final_collapse(runs, key) for key in measures.values()))
