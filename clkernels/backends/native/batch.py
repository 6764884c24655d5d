from typing import Any

import torch
from torch import Tensor

from clkernels.backends.native import modules
from clkernels.backends.native.table import DTYPE_CODES, Tile, address, launch
from clkernels.backends.reference.batch import Recipe

# A CIFAR image makes three blocks, so a batch of 64 covers an H100's 132 processors. Not yet tuned.
TILE = Tile(threads=128, chunk=1024)


def _arguments(
    images: list[Tensor], rows: list[Tensor | None], recipe: Recipe, out: Tensor
) -> tuple[Any, ...]:
    """`SourceArgument` and `AssemblyArgument` of csrc/common/batch.h."""
    sources = [
        (store.data_ptr(), 0, store.shape[0], store.shape[0], *store.stride())
        if picks is None
        else (store.data_ptr(), picks.data_ptr(), store.shape[0], picks.shape[0], *store.stride())
        for store, picks in zip(images, rows, strict=True)
    ]
    mean, std, padding, flip, rng = recipe
    addresses = address(mean), address(std), address(rng), out.data_ptr()
    last = not out.is_contiguous()
    return sources, (*out.shape[1:], padding, flip, last, *addresses, DTYPE_CODES[out.dtype])


def cpu(images: list[Tensor], rows: list[Tensor | None], recipe: Recipe, out: Tensor) -> None:
    arguments = _arguments(images, rows, recipe, out)
    modules.load("cpu").assemble_batch(*arguments, torch.get_num_threads())


def cuda(images: list[Tensor], rows: list[Tensor | None], recipe: Recipe, out: Tensor) -> None:
    arguments = _arguments(images, rows, recipe, out)
    modules.load("cuda").assemble_batch(*arguments, launch(out.device, TILE))
