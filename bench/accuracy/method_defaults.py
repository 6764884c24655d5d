"""Each method with no option. `tune` scores on validation data only.

`test` is for the built-in sample. The other two parts take CIFAR-100 and DINOv2-small: `pretrained`
runs the methods for pretrained models at 56 pixels, and `others` the rest at 28, which is quicker.
"""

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
FOR_PRETRAINED = ["ncm", "slda", "fecam", "ranpac", "slca"]
FOR_PRETRAINED += [name for name, kind in METHODS.items() if kind.own_head]
OTHERS = [name for name in ON_ANY_MODEL if name not in FOR_PRETRAINED]
PRETRAINED = {"pretrained": (56, FOR_PRETRAINED), "others": (28, ["ncm", *OTHERS])}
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
    )
    for value in values
]


def on_twenty_classes(options: Options) -> Results:
    """The results of a run on the data set's first twenty classes."""
    dataset, arrays = sources.load(Config(dataset=options["dataset"])), list[np.ndarray]()
    for part in (dataset.train, dataset.test):
        chosen = part[part.labels < 20]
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


if __name__ == "__main__":
    study = Study(__doc__, ["tune", "test", *PRETRAINED])
    table = Table(None if study.part == "tune" else "method_defaults")
    name = Path(study.arguments.dataset).name
    if study.part == "tune":
        for options in CANDIDATES:
            add_row(table, name, options, study.run(options | {"validation": 0.2}, range(100, 103)))
    elif study.part == "test":
        for options in ({"method": method} for method in ON_ANY_MODEL):
            add_row(table, name, options, study.run(options, range(3)))
    else:
        size, methods = PRETRAINED[study.part]
        for method in methods:
            options = {"method": method, "image_size": size} | FEW_IMAGES
            runs = study.measure(on_twenty_classes, options, [0])
            add_row(table, f"20 classes of {name}", options, runs)
