"""Each method with no option. `tune` scores on validation data only."""

import numpy as np

import cltrain
from bench.accuracy.split_mnist import command_line
from bench.accuracy.study import Options, Results, Study, print_head, print_row, scores
from cltrain.data.read import sources
from cltrain.options.defaults import VIT
from cltrain.options.run import Config
from cltrain.strategy import registry

METHODS = {
    name: registry.find(name, registry.METHOD)[1] for name in registry.built_in(registry.METHOD)
}
ON_ANY_MODEL = [name for name, kind in METHODS.items() if not (kind.own_head or kind.takes_terms)]
ADAPTING = ["slca", *(name for name, kind in METHODS.items() if kind.own_head)]
FEW_IMAGES: Options = {"model": VIT, "image_size": 56, "precision": "bf16"}
FEW_IMAGES |= {"train_per_class": 20, "test_per_class": 20, "crop_share": 1.0, "flip": True}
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
    return cltrain.run(**with_arrays)


if __name__ == "__main__":
    study = Study(__doc__, ["tune", "test", "pretrained"])
    print_head("Method", "Class-IL", "Task-IL")
    if study.part == "tune":
        for options in CANDIDATES:
            runs = study.run(options | {"validation": 0.2}, range(100, 103))
            print_row(f"`{command_line(options)}`", *scores(runs))
    elif study.part == "test":
        for name in ON_ANY_MODEL:
            print_row(f"`{name}`", *scores(study.run({"method": name}, range(3))))
    else:
        for name in ("ncm", *ADAPTING):
            runs = study.measure(on_twenty_classes, FEW_IMAGES | {"method": name}, [0])
            print_row(f"`{name}`", *scores(runs))
