"""Hands a layer's inputs and output gradients to the C++ kernel that squares its gradients."""

import torch
from torch import Tensor

from clkernels.backends.native import modules
from clkernels.backends.reference.gradient_squares import Geometry


def accumulate_gradient_squares_(
    total: Tensor, inputs: Tensor, grads: Tensor, geometry: Geometry
) -> None:
    """The arguments are those of the reference."""
    sizes = inputs.shape[2:], grads.shape[2:], total.shape[2:]
    axes = zip(*sizes, geometry.stride, geometry.padding_before, geometry.dilation, strict=True)
    inputs, grads = _with_flat_positions(inputs), _with_flat_positions(grads)
    modules.load("cpu").gradient_squares(
        total.data_ptr(),
        (inputs.data_ptr(), inputs.shape[1], *inputs.stride()),
        (grads.data_ptr(), grads.shape[1], *grads.stride()),
        len(inputs),
        *axes,
        torch.get_num_threads(),
    )


def _with_flat_positions(images: Tensor) -> Tensor:
    """Fp32 [B, channels, positions], in which the channels or the positions are consecutive."""
    flat = images.float().flatten(2)
    return flat if 1 in flat.stride()[1:] else flat.clone(memory_format=torch.contiguous_format)
