import torch

import cltrain
from clkernels.objective import SquaredNorm
from cltrain.config import resolve
from cltrain.data.dataset import Dataset
from cltrain.data.tasks import split
from cltrain.experiment import Experiment
from cltrain.options import METHODS

TINY_VIT = {"model": "test_vit", "weights": "random", "image_size": 32}
TARGETS = ("labels", "logits", "teacher", "uniform", "weights")
OWN = {
    "ranpac": {"method.width": 300},
    "unified": {"terms": [cltrain.Term(SquaredNorm(), target, 0.1) for target in TARGETS]},
}


def suited(options):
    """With a model that the method can use, at a size that a test can afford."""
    method = options.get("method", "derpp")
    if METHODS[method].own_head:
        return options | TINY_VIT
    return OWN.get(method, {}) | options


def experiment(arrays, **options):
    small = {"tasks": 3, "epochs": 1, "batch_size": 8, "replay_size": 5}
    options = suited(options)
    terms = options.pop("terms", ())
    settings = resolve(small | options, terms)
    dataset = Dataset.from_arrays(arrays)
    tasks = split(dataset, settings.config, torch.device("cpu"))
    torch.manual_seed(settings.config.seed)
    return Experiment.start(settings, tasks, None)


def trained(arrays, **options):
    run = experiment(arrays, **options)
    run.train(None, progress=False)
    return run.descent.strategy, run.tasks[-1].train[:8]
