"""Finding which sample each row of a layer's input belongs to.

An expert sees some tokens of some samples, a task's head sees some samples, and a sequence-first
layer sees them interleaved. Whatever the arrangement, scaling one sample's gradient by a power of
two scales the gradient of its rows by exactly that, and this identifies them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from clkernels.curvature.per_sample import taps
from clkernels.curvature.per_sample.taps import Use

# So many powers of two tell samples apart in one pass. fp16 has room for few.
_POWERS = 64
_FP16_POWERS = 4
# A row whose gradient is smaller than this adds nothing to a square in fp32.
_NEGLIGIBLE = 1e-28


def find_places(uses: Sequence[Use], logits: Tensor, kept: Tensor) -> set[Use]:
    """Sets each use's `places`, and returns the uses that have a row which serves two samples.

    Args:
        kept: [B, P], False for the logits that send no gradient.
    """
    count, dtypes = len(logits), {logits.dtype}
    base = taps.generic_gradient(logits).view(*kept.shape, -1) * kept[..., None]

    def sizes(gradient: Tensor) -> dict[Use, Tensor]:
        """Two norms of each row's gradient, which a chance agreement would have to match both."""
        found = {}

        def measure(use: Use, _inputs: Tensor, delta: Tensor) -> None:
            dtypes.add(delta.dtype)
            rows = delta.flatten(1).abs().to(torch.promote_types(delta.dtype, torch.float32))
            found[use] = torch.stack([rows.sum(1), rows.amax(1)])

        taps.backward(logits, gradient.view(logits.shape), uses, measure)
        return found

    plain = sizes(base)
    powers = _FP16_POWERS if torch.float16 in dtypes else _POWERS
    # A GPU may sum in another order in each pass.
    tolerance = 0.02 if dtypes & {torch.float16, torch.bfloat16} else 1e-3
    owners = {use: torch.zeros_like(norms[0], dtype=torch.int64) for use, norms in plain.items()}
    mixed, samples, unit = set(), torch.arange(count, device=logits.device), 1
    while unit < count:
        scales = torch.exp2((samples // unit % powers).float()).to(base.dtype)
        for use, norms in sizes(base * scales[:, None, None]).items():
            live = ~(plain[use][0] < _NEGLIGIBLE)
            exponents = torch.where(live, norms.log2() - plain[use].log2(), 0)
            digits = exponents[0].round().clamp(0, powers - 1)
            if not ((exponents - digits).abs() < tolerance).all():
                mixed.add(use)
            owners[use] += unit * digits.nan_to_num().long()
        unit *= powers
    for use in owners.keys() - mixed:
        rows = (~(plain[use][0] < _NEGLIGIBLE)).nonzero()[:, 0]
        if (owners[use] >= count).any():
            mixed.add(use)
        else:
            use.places = _grouped(rows, owners[use][rows], count)
    return mixed


def _grouped(rows: Tensor, owners: Tensor, count: int) -> Tensor:
    owners, order = owners.sort(stable=True)
    lengths = torch.bincount(owners, minlength=count)
    places = rows.new_full((count, int(lengths.max())), -1)
    starts = lengths.cumsum(0) - lengths
    places[owners, torch.arange(len(rows), device=rows.device) - starts[owners]] = rows[order]
    return places
