"""The cosine schedule."""

import math


def cosine_decay(step: int, steps: int) -> float:
    """The learning rate's factor: from 1 at the first step toward 0 after the last."""
    return 0.5 + 0.5 * math.cos(math.pi * (step / steps))
