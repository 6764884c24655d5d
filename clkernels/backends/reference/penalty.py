import torch
from torch import Tensor

from clkernels.backends.reference.rows import result_dtype


def penalize(operands: list[list[Tensor]], weight: Tensor, adds: bool) -> Tensor:
    """The value. The gradient is added to the fourth list, or written to it; it may be empty."""
    params, anchors, fishers, grads = operands
    dtype = result_dtype(*params, *anchors, *fishers)
    weight, sums = weight.reshape(()).to(dtype), []
    for index, (param, anchor, fisher) in enumerate(zip(params, anchors, fishers, strict=True)):
        moved = param.to(dtype) - anchor
        pull = fisher * moved
        sums.append((pull * moved).sum())
        if grads:
            grads[index].copy_(2 * weight * pull + (grads[index] if adds else 0))
    return weight * torch.stack(sums).sum()
