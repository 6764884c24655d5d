"""How far a task's features have moved since it was learned."""

import torch.nn.functional as F
from torch import Tensor

# Of each task: enough for a mean, and the memory stays small.
_MOST_SAMPLES = 256


class FeatureShift:
    def __init__(self) -> None:
        self.first: list[Tensor] = []

    def measure(self, task: int, features: Tensor) -> float | None:
        """The mean distance of a sample's normalised features from the first ones measured."""
        unit = F.normalize(features[:: -(-len(features) // _MOST_SAMPLES)].float())
        if task == len(self.first):
            self.first.append(unit)
        return float((unit - self.first[task]).norm(dim=1).mean()) if unit.shape[1] else None
