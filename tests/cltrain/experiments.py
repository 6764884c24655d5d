import torch

from cltrain.config import resolve
from cltrain.data.dataset import Dataset
from cltrain.data.tasks import split
from cltrain.options import METHODS
from cltrain.runner import Experiment

TINY_VIT = {"model": "test_vit", "weights": "random", "image_size": 32}


def suited(options):
    """With a model that the method can use, at a size that a test can afford."""
    method = options.get("method", "derpp")
    if METHODS[method].own_head:
        return options | TINY_VIT
    return {"method.width": 300} | options if method == "ranpac" else options


def experiment(arrays, **options):
    small = {"tasks": 3, "epochs": 1, "batch_size": 8, "replay_size": 5}
    settings = resolve(small | suited(options))
    dataset = Dataset.from_arrays(arrays)
    tasks = split(dataset, settings.config, torch.device("cpu"))
    return Experiment(settings, dataset.class_names, tasks, None)


def trained(arrays, **options):
    run = experiment(arrays, **options)
    run.train(None, progress=False)
    return run.descent.strategy, run.tasks[-1].train[:8]
