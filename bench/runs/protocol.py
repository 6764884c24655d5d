"""What all contenders of a whole run share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cltrain import models

TASKS, BATCH, BUFFER, LR, ALPHA, BETA = 5, 32, 500, 0.03, 0.1, 0.5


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
        torch.manual_seed(self.seed)
        images = self.test[0]
        return models.build(self.model, images.shape[1:], self.classes).to(images.device)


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
