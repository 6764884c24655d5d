"""A sample is known by a fingerprint of its contents, and not by its name, label or position.

So it is recognised after it has been renamed, moved to another class, or packed into another file.
"""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cltrain.data.samples import Samples


def fingerprint(contents: Any) -> int:
    """64 bits of a hash of bytes, or of a contiguous array."""
    return int.from_bytes(hashlib.sha256(contents).digest()[:8], "little", signed=True)


def of_block(inputs: Tensor) -> Tensor:
    """A fingerprint of each of the stored inputs."""
    rows = inputs.cpu().contiguous().numpy()
    return torch.from_numpy(np.fromiter(map(fingerprint, rows), np.int64, len(rows)))


def fingerprints(samples: Samples) -> Tensor:
    """A fingerprint of each sample's stored input. Streamed samples are read for it."""
    return torch.cat([torch.zeros(0, dtype=torch.int64), *map(of_block, samples.blocks())])
