"""The model for inputs that are features already, such as embeddings or the rows of a table."""

import math
from collections.abc import Sequence

from torch import nn


def identity(sample_shape: Sequence[int], classes: int) -> nn.Module:
    """A linear head on the inputs and one constant.

    Most classifiers on frozen features compare directions. Beside the constant, two rows that
    differ only in their length have different directions too.
    """
    width = math.prod(sample_shape)
    constant = nn.ConstantPad1d((0, 1), 2 * math.sqrt(width))
    return nn.Sequential(nn.Flatten(), constant, nn.Linear(width + 1, classes))
