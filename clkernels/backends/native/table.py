"""Tensors as the compiled modules take them: addresses, dtype codes and sizes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from clkernels.backends.native import fast_checks

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class Tile(NamedTuple):
    threads: int
    """In a block."""
    chunk: int
    """The elements of a block; a multiple of 64."""


def lists(*operands: Sequence[Tensor]) -> tuple[list[list[int]], list[list[int]], list[int]]:
    """`Lists` of csrc/common/lists.h. The sizes are the first operand's."""
    return fast_checks.lists(*operands) or (
        [list(map(Tensor.data_ptr, tensors)) for tensors in operands],
        [[DTYPE_CODES[tensor.dtype] for tensor in tensors] for tensors in operands],
        list(map(Tensor.numel, operands[0])),
    )


def launch(device: torch.device, tile: Tile) -> tuple[int, int, int, int]:
    """`Launch` of csrc/cuda/kernels.h. Host emulation has no stream."""
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    return device.index or 0, stream, *tile


def with_dense_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(-1) == 1 else matrix.contiguous()


def matrix(tensor: Tensor | None) -> tuple[int, int, int]:
    """`Matrix` of csrc/cpu/kernels.h, for a tensor with dense rows that the caller keeps alive."""
    if tensor is None:
        return 0, 0, 0
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], tensor.stride(0)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def scalar(value: Tensor, device: torch.device) -> tuple[int, float]:
    """`ScalarArgument` of csrc/cuda/kernels.h. One on the device is fp32, and kept alive."""
    return (value.data_ptr(), 0.0) if value.device == device else (0, float(value))


def partial_sums(tensors: Sequence[Tensor], tile: Tile, dtype: torch.dtype, *shape: int) -> Tensor:
    """A place for each thread. Adding them up in torch is, unlike atomics, the same in each run."""
    chunks = sum(-(-tensor.numel() // tile.chunk) for tensor in tensors)
    return tensors[0].new_empty(chunks * tile.threads, *shape, dtype=dtype)
