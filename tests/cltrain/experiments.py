import torch

from cltrain.config import resolve
from cltrain.data.dataset import Dataset
from cltrain.data.tasks import split
from cltrain.runner import Experiment


def experiment(arrays, **options):
    settings = resolve({"tasks": 3, "epochs": 1, "batch_size": 8, "replay_size": 5} | options)
    dataset = Dataset.from_arrays(arrays)
    tasks = split(dataset, settings.config, torch.device("cpu"))
    return Experiment(settings, dataset.class_names, tasks, None)


def trained(arrays, **options):
    run = experiment(arrays, **options)
    run.train(None, progress=False)
    return run.descent.strategy, run.tasks[-1].train[:8]
