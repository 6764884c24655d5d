"""What all contenders of a whole run share."""

import multiprocessing
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from cltrain import models
from cltrain.models.resnet import Block
from cltrain.models.small import FusedSequential

TASKS, BATCH, BUFFER, LR, ALPHA, BETA = 5, 32, 500, 0.03, 0.1, 0.5
T = TypeVar("T")


class Job(NamedTuple):
    method: str
    """er or derpp."""
    model: str
    tasks: list[tuple[Tensor, Tensor]]
    """uint8 NCHW images with their labels, on the device."""
    test: tuple[Tensor, Tensor]
    seed: int

    @property
    def classes(self) -> int:
        return int(self.test[1].max()) + 1

    def network(self) -> nn.Module:
        """The built-in model in torch's own layers, with its weights in channels_last."""
        torch.manual_seed(self.seed)
        images = self.test[0]
        return unfused(models.build(self.model, images.shape[1:], self.classes)).to(images.device)


class _PlainBlock(Block):
    def forward(self, inputs: Tensor) -> Tensor:
        return self.relu(self.second(self.first(inputs)).add_(self.shortcut(inputs)))


def unfused(model: nn.Module) -> nn.Module:
    """Takes our kernels out of a built-in model."""
    plain = {FusedSequential: nn.Sequential, Block: _PlainBlock}
    for module in model.modules():
        module.__class__ = plain.get(type(module), type(module))
    return model


class Outcome(NamedTuple):
    seconds: float
    steps: int
    accuracy: float | None


@torch.no_grad()
def accuracy(model: nn.Module, job: Job) -> float:
    images, labels = job.test
    predictions = torch.cat([model.eval()(part / 255).argmax(1) for part in images.split(256)])
    return 100 * float((predictions == labels).float().mean())


def finished(tensor: Tensor) -> Any:
    """Waits for the device."""
    return tensor.sum().item()


def made_up(samples: int, shape: tuple[int, ...], classes: int) -> tuple[Tensor, ...]:
    """Random images, for a benchmark that reports no accuracy."""
    inputs = torch.randint(256, (samples + classes, *shape), dtype=torch.uint8)
    labels = torch.arange(len(inputs)) % classes
    return inputs[:samples], labels[:samples], inputs[samples:], labels[samples:]


def in_new_process(measure: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def peak_mebibytes(device: str = "cpu") -> float:
    """The process's, or on a GPU, torch's."""
    if device != "cpu":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
