"""Launches the kernels of a batch normalisation. The arguments are those of the reference.

Each direction is two launches for any number of segments. In the first, each program sums over its
part of a segment. In the second, each adds up its segment's partial sums and writes its part.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from clkernels.backends.reference.batch_norm import Layer, Running
from clkernels.backends.triton import batch_norm_kernels as kernels
from clkernels.backends.triton.launching import launch

# A thread loads 32 bytes of each tensor in a tile, and does so three tiles ahead of their use.
TILE_BYTES, _WARPS, STAGES = 4096, 4, 4
# A tile's channels: a cache line of fp32 where they are last, and few where the positions are.
_CHANNELS_OF_PIXELS, _CHANNELS_OF_PLANES = 32, 4
# Every program of the second launch reads all partial sums of its segment, so they must be few.
_MOST_PARTS = 64
# A part has this many tiles or more, so that its work outweighs the reading of the partial sums.
_LEAST_TILES = 4
# The bounds are filled up to a multiple of so many segments, so that a step's first passes, which
# replay nothing yet, need no kernels of their own.
_SEGMENT_QUANTUM = 4


class _Grid(NamedTuple):
    programs: int
    partials: Tensor
    shape: tuple[Any, ...]
    constants: dict[str, Any]


def _grid(inputs: Tensor, layer: Layer) -> _Grid:
    """A row is one position of one sample. A program takes some rows of a block of channels."""
    channels, positions = inputs.shape[1], math.prod(inputs.shape[2:])
    plane = positions if inputs.is_contiguous() else 1
    width = _CHANNELS_OF_PLANES if plane > 1 else _CHANNELS_OF_PIXELS
    height = TILE_BYTES // inputs.element_size() // width
    parts = min(_MOST_PARTS, triton.cdiv(max(layer.sizes) * positions, _LEAST_TILES * height))
    sizes = *layer.sizes, *[0] * (-len(layer.sizes) % _SEGMENT_QUANTUM)
    # Triton compiles anew for each 1 and each multiple of 16 in a tuple, whatever it is told. So
    # the bounds travel as odd numbers from 3 on.
    bounds = tuple([2 * bound + 3 for bound in itertools.accumulate(sizes, initial=0)])
    group = math.gcd(channels, 8) if plane == 1 else 1
    return _Grid(
        len(layer.sizes) * parts * triton.cdiv(channels, width),
        layer.weight.new_empty(len(layer.sizes), parts, 3, channels),
        (bounds, len(layer.sizes), parts, channels // group, positions, plane),
        {
            "GROUP": group,
            "STAGES": STAGES,
            "ROWS": height,
            "COLUMNS": width,
            "LONG": len(inputs) * positions >= 1 << 30,  # a 64-bit division is slow
            "num_warps": _WARPS,
        },
    )


def forward(
    output: Tensor,
    inputs: Tensor,
    residual: Tensor | None,
    layer: Layer,
    running: Running | None,
    eps: float,
) -> Tensor:
    """Fills `output`, and returns each segment's means and inverse deviations."""
    programs, partials, shape, constants = _grid(inputs, layer)
    statistics = layer.weight.new_empty(len(layer.sizes), 2, inputs.shape[1])
    # A tensor that is switched off is never read, so any other can stand in for it.
    mean, variance, batches, momentum = running or (statistics, statistics, None, 0.0)
    counter = statistics if batches is None else batches
    launch(
        kernels.moments_kernel,
        programs,
        inputs,
        partials,
        counter,
        *shape,
        COUNTS=batches is not None,
        **constants,
    )
    launch(
        kernels.normalize_kernel,
        programs,
        output,
        inputs,
        inputs if residual is None else residual,
        layer.weight,
        layer.bias,
        partials,
        statistics,
        mean,
        variance,
        counter,
        float(momentum or 0),
        float(eps),
        *shape,
        ADDS=residual is not None,
        RELU=layer.relu,
        TRACKS=running is not None,
        AVERAGES=momentum is None,
        PARTS=_MOST_PARTS,
        maxnreg=168,  # left to itself, ptxas stops at 96 on sm_90 and spills
        **constants,
    )
    return statistics


def backward(
    input_grad: Tensor,
    residual_grad: Tensor | None,
    grad: Tensor,
    inputs: Tensor,
    output: Tensor | None,
    statistics: Tensor,
    layer: Layer,
) -> tuple[Tensor, Tensor]:
    """Fills `input_grad`, and returns the gradients of the weight and the bias."""
    programs, partials, shape, constants = _grid(inputs, layer)
    weight_grad, bias_grad = torch.empty_like(layer.weight), torch.empty_like(layer.bias)
    masked = grad if residual_grad is None else residual_grad
    shared = inputs, layer.weight, layer.bias, statistics, partials
    constants["RECOMPUTES"] = layer.relu and output is None
    launch(
        kernels.gradient_sums_kernel,
        programs,
        grad,
        grad if output is None else output,
        masked,
        *shared,
        *shape,
        MASKS=output is not None,
        **constants,
    )
    launch(
        kernels.input_gradient_kernel,
        programs,
        input_grad,
        weight_grad,
        bias_grad,
        masked,
        *shared,
        *shape,
        PARTS=_MOST_PARTS,
        **constants,
    )
    return weight_grad, bias_grad
