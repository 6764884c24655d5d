"""How far a task's features have moved since it was learned."""

import torch.nn.functional as F
from torch import Tensor

# So many samples of each task are enough for a mean, and take little memory.
_MOST_SAMPLES = 256


class FeatureShift:
    """Compares each task's features with those in `first`, which it fills as tasks are learned."""

    def __init__(self, first: dict[int, Tensor]) -> None:
        self.first = first

    def measure(self, task: int, features: Tensor) -> float | None:
        """The mean distance of a sample's normalised features from the first ones measured."""
        unit = F.normalize(features[:: -(-len(features) // _MOST_SAMPLES)].float())
        first = self.first.setdefault(task, unit)
        comparable = unit.shape[1] and unit.shape == first.shape  # a continued run may have more
        return float((unit - first).norm(dim=1).mean()) if comparable else None
