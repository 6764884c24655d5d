from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.config.options import RanPACOptions
from cltrain.data.tasks import Task
from cltrain.methods.shared.frozen import FrozenFeatures
from cltrain.models.network import Outputs
from cltrain.strategy.base import Setting, best_within

_STRENGTHS = [10.0**power for power in range(-8, 9)]


class RanPAC(FrozenFeatures):
    """RanPAC (McDonnell et al., 2023): ridge regression on h = ReLU(f W), with a random W.

    hᵀh and hᵀY are held as RᵀR and RᵀZ, where R has no more rows than columns. So until the samples
    outnumber the width, the system to solve is only as large as they are many.
    """

    options: RanPACOptions

    def __init__(self, setting: Setting, options: RanPACOptions) -> None:
        super().__init__(setting, options)
        shape, device = (self.network.use_features(), options.width), self.network.example.device
        self.projection = torch.randn(shape, generator=setting.generator).to(device)
        self.root = torch.empty(0, options.width, dtype=torch.float64, device=device)
        self.targets = self.root.new_empty(0, 0)
        self.readout = self.projection.new_empty(options.width, 0)

    def expanded(self, features: Tensor) -> Tensor:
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
        super().end_task(task)

    def _best_strength(self, rows: Tensor, targets: Tensor) -> float:
        """By the squared error on a fifth of the task's samples, after a fit to the others."""
        order = torch.randperm(len(rows), generator=self.setting.generator)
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
        scores = self.expanded(outputs.features) @ self.readout
        return (scores - F.one_hot(labels, scores.shape[1])).square().sum(1).mean()

    def predict(self, outputs: Outputs, allowed: Sequence[range]) -> list[Tensor]:
        return best_within(self.expanded(outputs.features) @ self.readout, allowed)

    def state_dict(self) -> dict[str, Any]:
        own = self.projection, self.root, self.targets, self.readout
        return super().state_dict() | {"regression": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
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
