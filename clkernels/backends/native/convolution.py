"""Hands a 3 × 3 convolution to its C++ kernels. The arguments are the reference's, in fp32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from clkernels.backends.native import modules
from clkernels.backends.native.table import address
from clkernels.backends.reference.convolution import Epilogue, Geometry

_LAST, _NOTHING = torch.channels_last, Epilogue()
_OF_CALL = 1_000_000


def is_faster(input_shape: Sequence[int], outputs: int, stride: int) -> bool:
    """Whether the kernel beats torch's direct convolution. It follows from the shape alone.

    Costs count as multiplications. They were fitted to timings of random shapes with AVX-512 and
    AVX2, on one thread and on two, and lean toward torch.
    """
    samples, inputs, height, width = input_shape
    height, width, pairs = -(-height // stride), -(-width // stride), inputs * outputs
    tiles, lanes = samples * -(-height // 4) * -(-width // 4), -(-inputs // 16) * 16
    if inputs > (16 * outputs if stride == 1 else outputs):
        return False  # Transforming the inputs would take most of the time.
    if stride == 1:
        of_tile, of_filters = 36 * (pairs + 2 * lanes + 9 * outputs), 300 * pairs
    else:
        of_tile, of_filters = 90 * (pairs + 4 * lanes + 3 * outputs), 400 * pairs
    direct = 9 * samples * height * width * pairs
    return tiles * of_tile + of_filters + _OF_CALL < direct


def forward(input: Tensor, weight: Tensor, after: Epilogue, geometry: Geometry) -> Tensor:
    output = _empty(input, geometry.output_shape(weight.shape[0]), _LAST)
    _convolve(output, _in(_LAST, input), weight, after, geometry.stride, backwards=False)
    return _in(geometry.layout, output)


def backward(
    grad: Tensor, input: Tensor | None, weight: Tensor | None, geometry: Geometry
) -> tuple[Tensor | None, Tensor | None]:
    grad, by_input, by_weight = _in(_LAST, grad), None, None
    if input is not None:
        input = _in(_LAST, input)
        by_weight = _empty(grad, (grad.shape[1], input.shape[1], 3, 3), _LAST)
        modules.load("cpu").filter_gradient(
            by_weight.data_ptr(),
            (input.data_ptr(), input.shape),
            (grad.data_ptr(), grad.shape),
            geometry.stride,
            torch.get_num_threads(),
        )
        by_weight = _in(geometry.layout, by_weight)
    if weight is not None:
        by_input = _empty(grad, geometry.input_shape, _LAST)
        _convolve(by_input, grad, weight, _NOTHING, geometry.stride, backwards=True)
        by_input = _in(geometry.layout, by_input)
    return by_input, by_weight


def _convolve(
    output: Tensor, images: Tensor, weight: Tensor, after: Epilogue, stride: int, *, backwards: bool
) -> None:
    inputs = weight.shape[1]
    if weight.is_contiguous(memory_format=_LAST):
        by_input, by_tap = 1, inputs
    else:
        weight, by_input, by_tap = weight.contiguous(), 9, 1
    if backwards:  # `Filters` of csrc/cpu/kernels.h then starts at the last tap, of 4 bytes each.
        filters = weight.data_ptr() + 8 * 4 * by_tap, 9 * inputs, by_input, -by_tap
    else:
        filters = weight.data_ptr(), by_input, 9 * inputs, by_tap
    scale = None if after.scale is None else after.scale.contiguous()
    bias = None if after.bias is None else after.bias.contiguous()
    residual = None if after.residual is None else _in(_LAST, after.residual)
    modules.load("cpu").convolve(
        (output.data_ptr(), output.shape),
        (images.data_ptr(), images.shape),
        filters,
        (address(scale), address(bias), address(residual), after.relu),
        stride,
        backwards,
        torch.get_num_threads(),
    )


def _empty(like: Tensor, shape: Sequence[int], layout: torch.memory_format) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _in(layout: torch.memory_format, images: Tensor) -> Tensor:
    """The images in a memory format. From the other of the two, torch's copy is much slower."""
    if images.is_contiguous(memory_format=layout):
        return images
    samples, channels, height, width = images.shape
    if layout is _LAST and images.is_contiguous():
        matrix = channels, height * width
    elif images.is_contiguous(memory_format=_LAST):
        matrix = height * width, channels
    else:
        return images.contiguous(memory_format=layout)
    result = _empty(images, images.shape, layout)
    modules.load("cpu").transpose(
        images.data_ptr(), result.data_ptr(), samples, *matrix, torch.get_num_threads()
    )
    return result
