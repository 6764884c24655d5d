"""Making a classifier's scores trustworthy, by samples that it was not trained on."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_DIRECTIONS, _SHRINKAGE, _FOLDS = 64, 5.0, 6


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
        directions: from `varying_directions`. The cosines then count these directions less.
    """

    centres: Tensor
    usual: Tensor
    directions: Tensor | None

    def __init__(
        self, centres: Tensor, usual: Tensor | None = None, directions: Tensor | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("centres", F.normalize(centres))
        self.register_buffer("usual", centres.new_tensor([0, 1]) if usual is None else usual)
        self.register_buffer("directions", directions)

    def cosines(self, features: Tensor) -> Tensor:
        """[N, classes]."""
        features, centres = features.to(self.centres), self.centres
        if (directions := self.directions) is not None:
            features = features - features @ directions.T @ directions
            centres = F.normalize(centres - centres @ directions.T @ directions)
        return F.normalize(features) @ centres.T

    def nearness(self, features: Tensor) -> Tensor:
        """[N], before it is compared with that of known samples."""
        cosines = self.cosines(features)
        return cosines.amax(1) - 0.5 * cosines.mean(1)

    @torch.no_grad()
    def fit(self, features: Tensor) -> "Familiarity":
        """Takes the features of at least two known samples that the centres do not come from."""
        if features.dim() != 2 or len(features) < 2:
            raise ValueError(f"features has shape {tuple(features.shape)}, but must be [N > 1, d]")
        self.usual = self.usual_of(self.nearness(features))
        return self

    @staticmethod
    def usual_of(nearness: Tensor) -> Tensor:
        """`usual`, from the nearness of at least two known samples."""
        spread, mean = torch.std_mean(nearness)
        # The mean and the spread of a few samples are uncertain. This follows Student's t.
        return torch.stack([mean, (spread * (1 + 1.5 / len(nearness))).clamp(min=1e-6)])

    def forward(self, features: Tensor) -> Tensor:
        deviations = (self.nearness(features) - self.usual[0]) / self.usual[1]
        return (5.5 * (1 + torch.erf(deviations / math.sqrt(2)))).clamp(max=1)


@torch.no_grad()
def varying_directions(features: Tensor, labels: Tensor, centres: Tensor) -> Tensor:
    """The directions [at most 64, d] in which features [N, d] vary most around their centres.

    Their lengths are such that x - x·DᵀD whitens by a covariance that is shrunk toward the
    identity. Pose and background then count less, and what makes a class counts more.
    """
    if features.dim() != 2 or not len(features) or labels.shape != features.shape[:1]:
        raise ValueError(
            f"features has shape {tuple(features.shape)}, but must be [N, d], for N > 0 labels"
        )
    units, own = F.normalize(features.to(centres)), F.normalize(centres)[labels]
    offsets = (units - (units * own).sum(1, keepdim=True) * own).nan_to_num()
    are_few = len(offsets) < offsets.shape[1]
    variances, vectors = torch.linalg.eigh(offsets @ offsets.T if are_few else offsets.T @ offsets)
    floor = (_SHRINKAGE * variances.sum() / offsets.shape[1]).clamp(min=1e-6)
    variances, vectors = variances[-_DIRECTIONS:].clamp(min=0), vectors[:, -_DIRECTIONS:].T
    removed = 1 - (floor / (floor + variances)).sqrt()
    return removed.sqrt()[:, None] * F.normalize(vectors @ offsets if are_few else vectors)


@torch.no_grad()
def left_out_nearness(features: Tensor, labels: Tensor, sums: Tensor, *, whitens: bool) -> Tensor:
    """The nearness of samples that the centres come from, each as if it had been left out.

    `sums` [classes, d] are those of each class's normalised features. A sample that then lies
    nearest to another class is dropped, as a wrong answer would be.
    """
    units, parts = F.normalize(features.to(sums)), []
    folds = labels.argsort(stable=True).argsort() % _FOLDS
    for fold in range(_FOLDS):
        out = folds == fold
        centres = sums.index_add(0, labels[out], units[out], alpha=-1)
        centres *= centres.norm(dim=1, keepdim=True) > 1e-4  # Of a lone sample, rounding is left.
        directions = None
        if whitens and not out.all():
            directions = varying_directions(units[~out], labels[~out], centres)
        without = Familiarity(centres, directions=directions)
        is_right = without.cosines(units[out]).argmax(1) == labels[out]
        parts.append(without.nearness(units[out][is_right & centres.any(1)[labels[out]]]))
    return torch.cat(parts)
