import pytest
import torch

from bench import timing
from cltrain.data.read import sources
from cltrain.data.tasks import split
from cltrain.strategy.resolving import resolve
from cltrain.training.trainer import Trainer

METHODS = {
    "ER": {"preset": "mnist-er-500"},
    "DER++": {"preset": "mnist-derpp-500"},
    "EWC": {"preset": "mnist-ewc"},
    "CPR": {"preset": "mnist-finetune", "method": "cpr"},
}


def two_steps(options, device):
    """In the second task. Refresh takes every second step."""
    settings = resolve(options | {"dataset": "fashion-sample"})  # of MNIST's shape
    dataset = sources.load(settings.config)
    tasks = split(dataset, settings.config, device, settings.config.seed)
    run = Trainer.start(settings, tasks, None)
    run.train_task(tasks[0])
    run.stepper.begin_task(tasks[1])
    run.stepper.optimizer.param_groups[0]["lr"] = 1e-6  # so that the batch stays new
    batch = next(tasks[1].train.batches(10, torch.Generator()))
    return lambda: [run.stepper.step(*batch) for _ in range(2)]


@pytest.mark.parametrize("method", METHODS)
def test_steps(compare, device, method):
    kinds = {timing.OURS: "none", "diagonal refresh": "diagonal", "K-FAC refresh": "kfac"}
    steps = {n: two_steps(METHODS[method] | {"refresh": kind}, device) for n, kind in kinds.items()}
    compare(f"Two steps of {method}, Split MNIST's setting", steps)
