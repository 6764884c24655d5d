"""Each method with no option. `tune` scores on validation data only.

`test` is for the built-in sample. `pretrained` takes CIFAR-100, and runs DINOv2-small on tasks of
four classes; `--classes` and `--image-size` make it smaller. `--methods` runs only those.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import cltrain
from bench.accuracy.split_mnist import command_line
from bench.accuracy.study import Options, Results, Study, figures
from bench.rows import Table
from cltrain.data.read import sources
from cltrain.options.defaults import VIT
from cltrain.options.run import Config
from cltrain.strategy import registry

METHODS = {
    name: registry.find(name, registry.METHOD)[1] for name in registry.built_in(registry.METHOD)
}
ON_ANY_MODEL = [name for name, kind in METHODS.items() if not (kind.own_head or kind.takes_terms)]
ON_PRETRAINED = [name for name, kind in METHODS.items() if not kind.takes_terms]
FEW_IMAGES: Options = {
    "model": VIT,
    "precision": "bf16",
    "train_per_class": 20,
    "test_per_class": 20,
}
CANDIDATES: list[Options] = [
    {"method": method, f"method.{option}": value}
    for method, option, values in (
        ("ewc", "strength", (10, 100, 300, 1000, 3000)),
        ("si", "strength", (10, 100, 300, 1000, 3000)),
        ("mas", "strength", (0.01, 0.1, 1, 10)),
        ("vcl", "kl_weight", (0.01, 0.1, 1)),
        ("nct", "distill", (50, 170)),
        ("pronc", "features", ("head-input", "before-relu")),
        ("clser", "span", (1, 0.2, 0.05, 0.01)),
    )
    for value in values
] + [{"method": "magmax", "lr": lr} for lr in (1e-5, 1e-4, 1e-3)]


def on_first_classes(options: Options) -> Results:
    """The results of a run on the data set's first classes: four for each task."""
    dataset, arrays = sources.load(Config(dataset=options["dataset"])), list[np.ndarray]()
    for part in (dataset.train, dataset.test):
        chosen = part[part.labels < 4 * options.get("tasks", 5)]
        arrays += [chosen.inputs.permute(0, 2, 3, 1).numpy(), chosen.labels.numpy()]
    with_arrays: Options = options | {"dataset": tuple(arrays)}
    try:
        return cltrain.run(**with_arrays)
    except cltrain.DivergedError as error:
        return error.results


def add_row(table: Table, data: str, options: Options, runs: list[Results]) -> None:
    scored = [run["summary"]["task_il"] for run in runs if run["status"] == "finished"]
    least = f"{min(scored):.2f}" if scored else ""
    table.add(data=data, options=command_line(options), **figures(runs), task_il_least=least)


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--classes", type=int, default=20)
    parser.add_argument("--image-size", type=int, default=56)
    given, sys.argv[1:] = parser.parse_known_args()
    study = Study(__doc__, ["tune", "test", "pretrained"])
    table = Table(None if study.part == "tune" else "method_defaults")
    name = Path(study.arguments.dataset).name
    if study.part == "tune":
        for options in (c for c in CANDIDATES if c["method"] in (given.methods or METHODS)):
            add_row(table, name, options, study.run(options | {"validation": 0.2}, range(100, 103)))
    elif study.part == "test":
        for options in ({"method": method} for method in given.methods or ON_ANY_MODEL):
            add_row(table, name, options, study.run(options, range(3)))
    else:
        for method in given.methods or ON_PRETRAINED:
            options = {"method": method, "image_size": given.image_size} | FEW_IMAGES
            options |= {} if given.classes == 20 else {"tasks": given.classes // 4}
            runs = study.measure(on_first_classes, options, [0])
            add_row(table, f"{given.classes} classes of {name}", options, runs)


if __name__ == "__main__":
    main()
