"""RanPAC (McDonnell et al., 2023)."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.config.fields import Count, Positive
from cltrain.data.tasks import Task
from cltrain.methods.shared.frozen import FrozenFeatures
from cltrain.models.network import Outputs
from cltrain.strategy.context import StrategyContext

_STRENGTHS = [10.0**power for power in range(-8, 9)]


class RanPAC(FrozenFeatures):
    """Ridge regression on random features.

    They are h = ReLU(f W), with the frozen features f and a random W.
    hᵀh and hᵀY are held as RᵀR and RᵀZ, where R has no more rows than columns. So until the samples
    outnumber the width, the system to solve is only as large as they are many.
    """

    @dataclass(frozen=True)
    class Options(FrozenFeatures.Options):
        train_first: bool = False
        width: Count = 10_000
        """Random features."""
        ridge: Positive | None = None
        """The ridge's strength. If not given: chosen on a fifth of each task's training samples."""

    name = "ranpac"

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        shape, device = (self.network.use_features(), options.width), self.network.example.device
        self.projection = torch.randn(shape, generator=context.generator).to(device)
        self.root = torch.empty(0, options.width, dtype=torch.float64, device=device)
        self.targets = self.root.new_empty(0, 0)
        self.readout = self.projection.new_empty(options.width, 0)

    def expanded(self, features: Tensor) -> Tensor:
        """The random features h."""
        return (features @ self.projection).relu_()

    def end_task(self, task: Task) -> None:
        rows = self.expanded(self.features(task.train)).double()
        targets = F.one_hot(task.train.labels, task.classes.stop).double()
        strength = self.options.ridge or self._best_strength(rows, targets)
        self.root, self.targets = _compressed(
            torch.cat([self.root, rows]),
            torch.cat([F.pad(self.targets, (0, len(task.classes))), targets]),
        )
        dual = _solve(self.root @ self.root.T, self.targets, strength)
        self.readout = (self.root.T @ dual).float()

    def _best_strength(self, rows: Tensor, targets: Tensor) -> float:
        """By the squared error on a fifth of the task's samples, after a fit to the others."""
        order = torch.randperm(len(rows), generator=self.context.generator)
        held, fitted = order.tensor_split([len(rows) // 5])
        if not len(held):
            return 1.0
        root, known = _compressed(rows[fitted], targets[fitted])
        gram, across = root @ root.T, rows[held] @ root.T
        return min(
            _STRENGTHS,
            key=lambda s: float((across @ _solve(gram, known, s) - targets[held]).norm()),
        )

    def task_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        scores = self.scores(outputs)
        return (scores - F.one_hot(labels, scores.shape[1])).square().sum(1).mean()

    def scores(self, outputs: Outputs) -> Tensor:
        return self.expanded(outputs.features) @ self.readout

    def state_dict(self) -> dict[str, Any]:
        tensors = self.projection, self.root, self.targets, self.readout
        return {"regression": tensors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.projection, self.root, self.targets, self.readout = state["regression"]


def _compressed(rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    if len(rows) <= rows.shape[1]:
        return rows, targets
    rotation, root = torch.linalg.qr(rows)
    return root, rotation.T @ targets


def _solve(gram: Tensor, targets: Tensor, strength: float) -> Tensor:
    damped = gram.clone()
    # Equal samples make the matrix singular, and a strength below its rounding would not help.
    damped.diagonal().add_(max(strength, 1e-14 * float(gram.trace())))
    return torch.cholesky_solve(targets, torch.linalg.cholesky_ex(damped).L)
