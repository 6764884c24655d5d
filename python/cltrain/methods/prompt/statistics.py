"""Past classes as Gaussians: a mean for each, and one covariance for all."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.methods.shared.means import class_sums


class ClassStatistics:
    """Gaussians of the normalised features. Their size does not grow with the samples."""

    def __init__(self, width: int, shrinkage: float, device: torch.device) -> None:
        self.shrinkage = shrinkage
        self.means = torch.empty(0, width, device=device)
        self.scatter = torch.zeros(width, width, device=device)
        self.count = 0
        self.root = torch.eye(width, device=device)
        """The covariance's Cholesky factor."""
        self.directions = self.means
        """Each mean times the covariance's inverse."""

    def add(self, features: Tensor, labels: Tensor, classes: range) -> None:
        unit = F.normalize(features.float())
        sums = class_sums(features.float(), labels - classes.start, len(classes))
        self.means = torch.cat([self.means, sums / (labels - classes.start).bincount()[:, None]])
        centred = unit - self.means[labels]
        self.scatter, self.count = self.scatter.addmm(centred.T, centred), self.count + len(unit)
        covariance = self.scatter.cpu().double() / self.count
        # The floor is for classes of one sample, which have no spread at all.
        variance = max(float(covariance.diagonal().mean()), 1e-8)
        covariance = covariance.lerp(variance * torch.eye(len(covariance)).double(), self.shrinkage)
        root = torch.linalg.cholesky_ex(covariance).L
        self.directions = torch.cholesky_solve(self.means.cpu().double().T, root).T.to(self.means)
        self.root = root.to(self.means)

    def sample(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Features and their labels, from all classes alike."""
        labels = torch.randint(len(self.means), (count,), generator=generator).to(self.means.device)
        noise = torch.randn(count, len(self.root), generator=generator).to(self.root)
        return self.means[labels].addmm_(noise, self.root.T), labels

    def logits(self, features: Tensor) -> Tensor:
        """Each class's log-density, up to a term that they all share."""
        offsets = -0.5 * (self.means * self.directions).sum(1)
        return F.linear(F.normalize(features.float()), self.directions, offsets)

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
