"""Matrix products in C++, for processors on which torch's own run below the peak."""

import functools

import torch
from torch import Tensor

from clkernels.backends.native import modules
from clkernels.backends.native.table import address
from clkernels.backends.reference import product as reference

# With fewer multiplications, or a thinner matrix, the call costs more than the kernel wins.
LEAST_WORK, _LEAST_ROWS, _LEAST_COLUMNS, _LEAST_DEPTH = 1 << 21, 4, 6, 16


@functools.cache
def outruns_blas() -> bool:
    return (
        modules.missing("cpu", torch.device("cpu")) is None and modules.load("cpu").outruns_blas()
    )


def is_faster(rows: int, depth: int, columns: int) -> bool:
    """Whether the kernel beats torch. It follows from the processor and the shape alone."""
    return (
        rows * depth * columns >= LEAST_WORK
        and rows >= _LEAST_ROWS
        and columns >= _LEAST_COLUMNS
        and depth >= _LEAST_DEPTH
        and outruns_blas()
    )


def product(
    left: Tensor,
    right: Tensor,
    out: Tensor | None = None,
    addend: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """The reference's `product` of fp32 or fp64 matrices, by the kernel where that is faster."""
    chosen = multiply if is_faster(left.shape[0], *right.shape) else reference.product
    return chosen(left, right, out, addend, scale)


def products(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """`torch.bmm` on any device, by the kernel where that is faster."""
    is_plain = out.is_cpu and left.dtype is right.dtype is torch.float32
    if not (is_plain and is_faster(left.shape[1], *right.shape[1:])):
        return torch.bmm(left, right, out=out)
    for operands in zip(left, right, out, strict=True):
        multiply(*operands)
    return out


def multiply(
    left: Tensor,
    right: Tensor,
    out: Tensor | None = None,
    addend: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """The reference's `product` by the kernel. No size is 0, and `out` has dense rows."""
    left, right = _with_a_dense_side(left), _with_a_dense_side(right)
    (rows, depth), columns = left.shape, right.shape[1]
    out = left.new_empty(rows, columns) if out is None else out
    if addend is not None and addend.stride(-1) != 1:
        addend = addend.contiguous()
    modules.load("cpu").product(
        left.dtype is torch.float64,
        (left.data_ptr(), *left.stride()),
        (right.data_ptr(), *right.stride()),
        out.data_ptr(),
        out.stride(0),
        rows,
        depth,
        columns,
        address(addend),
        0 if addend is None or addend.dim() == 1 else addend.stride(0),
        scale,
        torch.get_num_threads(),
    )
    return out


def _with_a_dense_side(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.clone(memory_format=torch.contiguous_format)
