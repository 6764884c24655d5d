"""The defaults for texts: chosen on validation data, and then scored on the test set.

python -m bench.accuracy.texts validation --dataset banking77
python -m bench.accuracy.texts test --dataset banking77
"""

from bench.accuracy.study import Options, Study, figures
from bench.rows import Table

# Each case has its seeds. One is enough for a method that draws nothing.
CASES: dict[str, list[tuple[Options, int]]] = {
    "validation": [
        *(({"method": method}, 1) for method in ("ncm", "slda", "fecam", "ranpac", "klda")),
        ({"method": "er", "freeze": True}, 1),
        ({"model": "sentence-transformers/all-MiniLM-L12-v2"}, 1),
        ({"model": "intfloat/e5-small-v2"}, 1),
    ],
    "test": [
        ({"method": "ncm"}, 1),
        ({"method": "slda"}, 1),
        ({"method": "er", "freeze": True}, 3),
        ({}, 3),
    ],
}


def main() -> None:
    study, table = Study(__doc__, list(CASES)), Table("texts")
    split = {"validation": 0.2} if study.part == "validation" else {}
    for options, seeds in CASES[study.part]:
        # The case without a method has no option but the data.
        runs = study.run(({"tasks": 7} if options else {}) | split | options, range(seeds))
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
