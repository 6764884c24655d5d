"""Starting a kernel, and the table of tile sizes."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Chosen to spill no registers from sm_80 to sm_120; bench/sweep_tiles.py times the alternatives.
TILES = {
    "small": Tile(16, 32, 32, 4, 2),
    "large": Tile(64, 64, 16, 4, 4),
}
_MOST_ROWS_OF_SMALL = 256
OPTIONS = {"enable_fp_fusion": True}  # no longer the default from Triton 3.10 on


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """On the device of the first argument, and its current stream."""
    with torch.cuda.device_of(arguments[0]):
        kernel[(programs,)](*arguments, **constants, **OPTIONS)


def passed(scalar: Tensor, device: torch.device) -> Tensor | float:
    """A scalar on the device is read there, so that a graph replay sees its newest value."""
    return scalar if scalar.device == device else float(scalar)


def strided(*matrices: Tensor) -> list[Any]:
    return [item for matrix in matrices for item in (matrix, matrix.stride())]


def tile_for(features: Tensor) -> Tile:
    # Unaligned rows are loaded element by element, for which a large tile lacks registers.
    small = len(features) <= _MOST_ROWS_OF_SMALL or features.shape[1] % 16
    return TILES["small" if small else "large"]


def row_constants(width: int) -> dict[str, int]:
    """For a kernel with one program a row: two 16-byte loads a thread."""
    block = min(triton.next_power_of_2(width), 1024)
    return {"WIDTH": width, "BLOCK": block, "num_warps": max(1, block // 256)}


def precision(left: Tensor, right: Tensor) -> str:
    """How `blocks.dot` multiplies tiles of these. Three TF32 products come close to one in fp32."""
    if left.element_size() == right.element_size() == 2:
        return "16-bit" if left.dtype is right.dtype else "tf32"  # TF32 holds both kinds exactly
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"
