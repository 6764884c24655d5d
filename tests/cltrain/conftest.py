import numpy as np
import pytest


@pytest.fixture
def arrays():
    """Six classes of 8×8 grey images, each a noisy copy of its own pattern."""
    random = np.random.default_rng(0)
    patterns = random.integers(40, 216, (6, 8, 8, 1))
    data = {}
    for part, count in (("train", 240), ("test", 60)):
        labels = data[f"y_{part}"] = np.arange(count) % 6
        noise = random.integers(-40, 40, (count, 8, 8, 1))
        data[f"x_{part}"] = (patterns[labels] + noise).astype(np.uint8)
    return data
