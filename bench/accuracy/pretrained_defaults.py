"""The defaults for a pretrained model, on validation data: six classes of 20 training images."""

import argparse

import numpy as np

import cltrain
from bench.accuracy.study import Options
from bench.rows import Table
from cltrain.data.read import sources
from cltrain.options.run import Config

MODELS = {"facebook/dinov2-small": 56, "resnet18.a1_in1k": 64}
CANDIDATES: dict[str, Options] = {
    "ncm": {"method": "ncm"},
    "ranpac": {"method": "ranpac"},
    "er --freeze": {"method": "er", "freeze": True},
    **{
        f"er --backbone-lr {rate}": {"method": "er", "backbone_lr": float(rate)}
        for rate in ("1e-5", "1e-4", "1e-3")
    },
    "er --lr 0.03": {"method": "er", "lr": 0.03},
}


def six_classes(name: str) -> tuple[np.ndarray, ...]:
    """The first six classes. The test part is never scored, so it repeats the training part."""
    train = sources.load(Config(dataset=name)).train
    chosen = train[train.labels < 6]
    return 2 * (chosen.inputs.permute(0, 2, 3, 1).numpy(), chosen.labels.numpy())


def accuracy(options: Options) -> float:
    """A run that diverges counts as 0."""
    try:
        results = cltrain.run(train_per_class=50, validation=0.6, tasks=3, **options)
    except cltrain.DivergedError:
        return 0.0
    return results["summary"]["accuracy"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="an npz file of CIFAR-100")
    sets = {
        "cifar100": parser.parse_args().file,
        "fashion_mnist": "fashion-sample",
        "mnist": "mnist",
    }
    data, table = (
        {key: six_classes(name) for key, name in sets.items()},
        Table("pretrained_defaults"),
    )
    for model, size in MODELS.items():
        for title, options in CANDIDATES.items():
            common = options | {"model": model, "image_size": size, "crop_share": 1.0, "flip": True}
            row = {key: accuracy(common | {"dataset": arrays}) for key, arrays in data.items()}
            row["mean"] = float(np.mean([*row.values()]))
            table.add(
                model=model, options=title, seeds=1, **{k: f"{x:.1f}" for k, x in row.items()}
            )
