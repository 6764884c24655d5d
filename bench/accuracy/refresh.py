"""Refresh learning against its base method. `tune-*` scores on a validation split only."""

from bench.accuracy.study import Options, Study, figures, paired_difference
from bench.rows import Table

# Two epochs are too few for augmentation to pay.
_CIFAR = {"model": "convnet", "tasks": 10, "epochs": 2, "augment": False, "buffer_size": 500}
BASES: dict[str, dict[str, Options]] = {
    "mnist": {
        "ER": {"preset": "mnist-er-500"},
        "DER++": {"preset": "mnist-derpp-500"},
        "EWC": {"preset": "mnist-ewc"},
        "CPR": {"preset": "mnist-finetune", "method": "cpr"},
    },
    "cifar100": {"DER++": _CIFAR | {"method": "derpp", "method_options": {"alpha": 0.3}}},
}
# Neither of the others beat the default, in the middle, so `test` keeps it.
CANDIDATES: list[Options] = [{"lr": 0.003}, {"lr": 0.03}, {"lr": 0.03, "temperature": 0}]


def with_refresh(base: Options, options: Options, curvature: str = "diagonal") -> Options:
    return base | {"refresh": curvature, "refresh_options": options}


def tune(study: Study, data: str) -> None:
    base = BASES[data]["DER++"] | {"validation": 0.1}
    seeds = (100, 101)
    table = Table()
    table.add(refresh="none", **figures(study.run(base, seeds)))
    for options in CANDIDATES:
        table.add(refresh=options, **figures(study.run(with_refresh(base, options), seeds)))


def test(study: Study, data: str) -> None:
    table = Table("refresh")
    for method, base in BASES[data].items():
        seeds = range(4 if data == "mnist" else 5)
        plain = study.run(base, seeds)
        variants = {"none": base, "diagonal": with_refresh(base, {})}
        if data == "mnist":
            variants["K-FAC"] = with_refresh(base, {}, "kfac")
        if method in ("ER", "DER++"):
            variants["diagonal, `official`"] = with_refresh(base, {"preset": "official"})
        for name, options in variants.items():
            runs = study.run(options, seeds)
            gains = {
                f"{key}_gain": "" if name == "none" else paired_difference(runs, plain, key)
                for key in ("class_il", "task_il")
            }
            table.add(dataset=data, method=method, refresh=name, **figures(runs), **gains)


if __name__ == "__main__":
    study = Study(__doc__, [f"{stage}-{data}" for stage in ("tune", "test") for data in BASES])
    stage, data = study.part.split("-")
    {"tune": tune, "test": test}[stage](study, data)
