"""The defaults for texts: chosen on validation data, and then scored on the test set.

python -m bench.accuracy.texts validation --dataset banking77
python -m bench.accuracy.texts folds --dataset banking77
python -m bench.accuracy.texts test --dataset banking77

One validation part is too small to rank the best three methods. So `folds` scores them on each
fifth of the training texts in turn, and its spread is over the fifths.
"""

import csv
from pathlib import Path

import numpy as np

import cltrain
from bench.accuracy.study import Options, Results, Study, figures
from bench.rows import Table

FOLDS = 5
# Each case has its seeds. One is enough for a method that draws nothing.
CASES: dict[str, list[tuple[Options, int]]] = {
    "validation": [
        *(({"method": method}, 1) for method in ("ncm", "slda", "fecam", "ranpac", "klda")),
        ({"method": "er", "freeze": True}, 1),
        ({"model": "sentence-transformers/all-MiniLM-L12-v2"}, 1),
        ({"model": "intfloat/e5-small-v2"}, 1),
    ],
    "folds": [({"method": method}, FOLDS) for method in ("fecam", "ranpac", "klda")],
    "test": [
        ({"method": "ncm"}, 1),
        ({"method": "slda"}, 1),
        ({"method": "er", "freeze": True}, 3),
        ({"method": "klda"}, 3),
        ({}, 3),
    ],
}


def on_fold(options: Options) -> Results:
    """The seed also says which fifth is held out."""
    with Path(options["dataset"], "train.csv").open(newline="", encoding="utf-8") as stream:
        rows = np.array(list(csv.reader(stream))[1:], dtype=object)
    is_held = np.arange(len(rows)) % FOLDS == options["seed"]
    columns = (column.tolist() for part in (rows[~is_held], rows[is_held]) for column in part.T)
    whole: Options = options | {"dataset": tuple(columns)}
    return cltrain.run(**whole)


def main() -> None:
    study, table = Study(__doc__, list(CASES)), Table("texts")
    split = {"validation": 0.2} if study.part == "validation" else {}
    for options, seeds in CASES[study.part]:
        # The case without a method has no option but the data.
        whole = ({"tasks": 7} if options else {}) | split | options
        if study.part == "folds":
            runs = study.measure(on_fold, whole, range(seeds))
        else:
            runs = study.run(whole, range(seeds))
        config = runs[0]["config"]
        table.add(
            scored_on=study.part,
            model=config["model"],
            method=config["method"] + (" --freeze" if config["freeze"] else ""),
            tasks=len(runs[0]["classes"]),
            **figures(runs, "accuracy"),
        )


if __name__ == "__main__":
    main()
