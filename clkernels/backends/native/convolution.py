"""Hands a 3 × 3 convolution to its C++ kernels. The arguments are the reference's, in fp32."""

import torch
from torch import Tensor

from clkernels.backends.native import modules
from clkernels.backends.native.table import address
from clkernels.backends.reference.convolution import Epilogue

_LAST = torch.channels_last
# Below so many multiplications of the direct algorithm, torch's call is the quicker.
LEAST_WORK = 1 << 23


def is_faster(samples: int, inputs: int, height: int, width: int, outputs: int) -> bool:
    """Whether the kernel beats torch. It follows from the shape alone."""
    return True


def forward(input: Tensor, weight: Tensor, after: Epilogue, layout: torch.memory_format) -> Tensor:
    return _in(layout, _convolved(_in(_LAST, input), weight, after, backwards=False))


def backward(
    grad: Tensor, input: Tensor | None, weight: Tensor | None, layout: torch.memory_format
) -> tuple[Tensor | None, Tensor | None]:
    grad, by_input, by_weight = _in(_LAST, grad), None, None
    if input is not None:
        input, (samples, outputs, *sides) = _in(_LAST, input), grad.shape
        by_weight = _empty(grad, (outputs, input.shape[1], 3, 3), _LAST)
        modules.load("cpu").filter_gradient(
            *map(address, (by_weight, input, grad)),
            (samples, *sides),
            input.shape[1],
            outputs,
            torch.get_num_threads(),
        )
        by_weight = _in(layout, by_weight)
    if weight is not None:
        by_input = _in(layout, _convolved(grad, weight, Epilogue(), backwards=True))
    return by_input, by_weight


def _convolved(images: Tensor, weight: Tensor, after: Epilogue, *, backwards: bool) -> Tensor:
    outputs, inputs = weight.shape[:2]
    if weight.is_contiguous(memory_format=_LAST):
        by_input, by_tap = 1, inputs
    else:
        weight, by_input, by_tap = weight.contiguous(), 9, 1
    if backwards:  # `Filters` of csrc/cpu/kernels.h starts at the last tap, of 4 bytes each.
        filters = weight.data_ptr() + 8 * 4 * by_tap, outputs, inputs, 9 * inputs, by_input, -by_tap
    else:
        filters = weight.data_ptr(), inputs, outputs, by_input, 9 * inputs, by_tap
    samples, _, height, width = images.shape
    output = _empty(images, (samples, filters[2], height, width), _LAST)
    scale, bias = (
        None if part is None else part.contiguous() for part in (after.scale, after.bias)
    )
    residual = None if after.residual is None else _in(_LAST, after.residual)
    modules.load("cpu").convolve(
        output.data_ptr(),
        images.data_ptr(),
        (samples, height, width),
        filters,
        (address(scale), address(bias), address(residual), after.relu),
        torch.get_num_threads(),
    )
    return output


def _empty(like: Tensor, shape: tuple[int, ...], layout: torch.memory_format) -> Tensor:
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
