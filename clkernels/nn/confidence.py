"""Making a classifier's scores trustworthy, by samples that it was not trained on."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@torch.no_grad()
def calibrating_scale(scores: Tensor, labels: Tensor) -> float:
    """The factor on scores [N, classes] at which their softmax is as sure as it is right.

    It minimises the log loss of the best class's probability against whether that class is right.
    A quarter of a sample counts against either outcome, so that a few right answers do not make it
    certain. The factor is positive, so it changes no prediction.
    """
    if scores.dim() != 2 or not len(scores) or labels.shape != scores.shape[:1]:
        raise ValueError(
            f"scores has shape {tuple(scores.shape)}, but must be [N, classes], for N > 0 labels"
        )
    best, classes = scores.double().max(1, keepdim=True)
    others = (scores - best).scatter(1, classes, -torch.inf)
    leads = -others.amax(1)
    usable = leads.isfinite()  # Otherwise no factor has any effect.
    if not (leads[usable] > 0).any():
        return 1.0
    right, others = (classes[:, 0] == labels)[usable].double(), others[usable]
    targets = (len(right) * right + 0.25) / (len(right) + 0.5)

    def loss(power: float) -> float:
        log_odds = -(10**power * others).logsumexp(1)
        return float(F.binary_cross_entropy_with_logits(log_odds, targets))

    # The search starts where the usual lead is odds of e to 1, and narrows twice.
    power = -math.log10(leads[usable & (leads > 0)].median())
    for step in (0.3, 0.05, 0.008):
        power = min((power + step * n for n in range(-6, 7)), key=loss)
    return float(10**power)


class Familiarity(nn.Module):
    """How near features [N, d] lie to the known classes, from 0 for foreign to 1.

    A sample's nearness is its highest cosine with a class's centre, less half of its mean cosine,
    which discounts what all classes have in common. Known samples' nearness is taken as normal.
    The result is eleven times the share of them that lie farther out, and at most 1. So a threshold
    of 0.8 turns away about 7% of the known samples, with any number of classes.

    Args:
        centres: [classes, d], each class's mean direction.
        usual: the mean and the standard deviation of known samples' nearness. `fit` sets them.
    """

    centres: Tensor
    usual: Tensor

    def __init__(self, centres: Tensor, usual: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("centres", F.normalize(centres))
        self.register_buffer("usual", centres.new_tensor([0, 1]) if usual is None else usual)

    def nearness(self, features: Tensor) -> Tensor:
        """[N], before it is compared with that of known samples."""
        cosines = F.normalize(features.to(self.centres)) @ self.centres.T
        return cosines.amax(1) - 0.5 * cosines.mean(1)

    @torch.no_grad()
    def fit(self, features: Tensor) -> "Familiarity":
        """Takes the features of at least two known samples that the centres do not come from."""
        if features.dim() != 2 or len(features) < 2:
            raise ValueError(f"features has shape {tuple(features.shape)}, but must be [N > 1, d]")
        spread, mean = torch.std_mean(self.nearness(features))
        # The mean and the spread of a few samples are uncertain. This follows Student's t.
        self.usual = torch.stack([mean, (spread * (1 + 1.5 / len(features))).clamp(min=1e-6)])
        return self

    def forward(self, features: Tensor) -> Tensor:
        deviations = (self.nearness(features) - self.usual[0]) / self.usual[1]
        return (5.5 * (1 + torch.erf(deviations / math.sqrt(2)))).clamp(max=1)
