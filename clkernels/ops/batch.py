"""From stored bytes to a model's input, in one pass."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from clkernels import torch_private
from clkernels.backends.native import batch as native
from clkernels.backends.native import shortcuts
from clkernels.backends.reference import batch as reference
from clkernels.ops import checks, layout
from clkernels.ops.dispatch import Kernels, implementations
from clkernels.ops.library import as_list, define

# The kernels index within an image in 32 bits.
MOST_ELEMENTS = 1 << 30
_BYTES = frozenset({torch.uint8})
_FORMATS = torch.contiguous_format, torch.channels_last
_KERNELS = Kernels(
    "assemble_batch", implementations(reference.assemble_batch, native.cpu, native.cuda)
)


def assemble_batch(
    images: Tensor | Sequence[Tensor],
    rows: Tensor | Sequence[Tensor | None] | None = None,
    *,
    mean: Tensor | Sequence[float] | None = None,
    std: Tensor | Sequence[float] | None = None,
    padding: int = 0,
    flip: bool = False,
    rng: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """(flip(crop(images[rows]))/255 − mean)/std, for one store or several joined: [B, C, H, W].

    Sample b takes the random words w of ⌊i/4⌋ = b and n = 0, in the layout of docs/ops.md. Its crop
    starts at ⌊w₀·(2·padding + 1)/2³²⌋ from the top, and likewise by w₁ from the left. It is
    mirrored if w₂ ≥ 2³¹. An image has at most 2³⁰ elements.

    Args:
        images: uint8 [N, C, H, W] of any strides, or a list, such as a task's and a buffer's.
        rows: for each of them the indices to take, or None for all.
        mean, std: one number for each channel.
        padding: each image is cropped at random from itself with so many black pixels around it.
        flip: whether half of the images are mirrored.
        rng: as for `fisher_ascent_`. A call that pads or flips adds 1 to its offset.
        dtype, memory_format: of the result. The format may also be `torch.channels_last`.
    """
    images = [images] if isinstance(images, Tensor) else as_list("images", images)
    if rows is None or isinstance(rows, Tensor):
        rows = [None] * len(images) if rows is None else [rows]
    if memory_format not in _FORMATS:
        raise ValueError(f"memory_format must be {_FORMATS[0]} or {_FORMATS[1]}")
    if not images:
        raise ValueError("images has no tensors")
    statistics = _per_channel("mean", mean, images[0]), _per_channel("std", std, images[0])
    arguments = images, rows, *statistics, padding, flip, rng, dtype
    batch = _KERNELS.shortcut(shortcuts.assemble_batch, images[0], *arguments, memory_format)
    return _OP(*arguments, memory_format == _FORMATS[1]) if batch is None else batch


def _per_channel(name: str, values: Tensor | Sequence[float] | None, like: Tensor) -> Tensor | None:
    if values is None or isinstance(values, Tensor):
        return values
    numbers = tuple(map(float, values))
    if torch.compiler.is_compiling() or torch_private.dispatch_modes():
        return layout.beside(torch.tensor(numbers, dtype=torch.float32, device="cpu"), like)
    return _remembered(name, numbers, like.device)


@functools.cache  # a copy to the GPU would wait for it, and a graph may hold the tensor's address
def _remembered(name: str, numbers: tuple[float, ...], device: torch.device) -> Tensor:
    if not all(math.isfinite(value) and (value > 0 or name == "mean") for value in numbers):
        raise ValueError(f"{name} must be {'finite' if name == 'mean' else 'positive'}: {numbers}")
    return torch.tensor(numbers, dtype=torch.float32, device=device)


def _run(
    images: list[Tensor],
    rows: list[Tensor | None],
    mean: Tensor | None,
    std: Tensor | None,
    padding: int,
    flip: bool,
    rng: Tensor | None,
    dtype: torch.dtype,
    channels_last: bool,
) -> Tensor:
    if len(rows) != len(images) or not images:
        raise ValueError(f"rows has {len(rows)} entries, but images has {len(images)} tensors")
    device, shape = images[0].device, images[0].shape[1:]
    rows = [_checked(n, images[n], picks, shape, device) for n, picks in enumerate(rows)]
    if shape.numel() > MOST_ELEMENTS or not 0 <= padding < MOST_ELEMENTS:
        raise ValueError(f"padding and an image's elements must be from 0 to {MOST_ELEMENTS}")
    if dtype not in checks.FLOATS:
        raise TypeError(f"dtype must be a floating-point type, not {dtype}")
    mean, std = _statistic("mean", mean, shape, device), _statistic("std", std, shape, device)
    if rng is not None:
        checks.check_counters("rng", rng, device, "seed", "offset")
    kernel = _KERNELS.choose(device, (dtype,))

    state = None
    if padding or flip:
        state = torch.randint(1 << 62, (2,), device=device) if rng is None else rng.contiguous()
    out = _empty(images, rows, dtype, channels_last)
    kernel(images, rows, reference.Recipe(mean, std, padding, flip, state), out)
    if rng is not None and state is not None:
        layout.write_back([rng], [state])
    return out


def _checked(
    index: int, images: Tensor, rows: Tensor | None, shape: torch.Size, device: torch.device
) -> Tensor | None:
    """The rows as a kernel reads them."""
    checks.check_tensor(f"images[{index}]", images, device, _BYTES)
    if len(shape) != 3 or images.shape[1:] != shape:
        raise ValueError(
            f"images[{index}] has shape {tuple(images.shape)}, but all must be [N, C, H, W], with "
            "one C, H and W"
        )
    if rows is None:
        return None
    checks.check_tensor(f"rows[{index}]", rows, device, checks.INTEGERS)
    if rows.dim() != 1:
        raise ValueError(f"rows[{index}] has shape {tuple(rows.shape)}, but must be a vector")
    if rows.shape[0] and (rows.is_cpu or not images.shape[0]):
        lowest, highest = checks.extremes(rows)
        if lowest < 0 or highest >= images.shape[0]:
            raise ValueError(
                f"rows[{index}] runs from {lowest} to {highest}, but there are {len(images)} images"
            )
    return (rows if rows.dtype is torch.int64 else rows.long()).contiguous()


def _statistic(
    name: str, values: Tensor | None, shape: torch.Size, device: torch.device
) -> Tensor | None:
    if values is None:
        return None
    checks.check_tensor(name, values, device)
    checks.check_shape(name, values, shape[:1])
    return (values if values.dtype is torch.float32 else values.float()).contiguous()


def _empty(
    images: list[Tensor], rows: list[Tensor | None], dtype: torch.dtype, channels_last: bool
) -> Tensor:
    count = sum([(images[n] if picks is None else picks).shape[0] for n, picks in enumerate(rows)])
    shape, device = (count, *images[0].shape[1:]), images[0].device
    return torch.empty(shape, dtype=dtype, device=device, memory_format=_FORMATS[channels_last])


def _fake(images: list[Tensor], rows: list[Tensor | None], *options: Any) -> Tensor:
    others = [value for value in (*rows, *options) if isinstance(value, Tensor)]
    checks.check_devices({"images": images, "the other tensors": others})
    return _empty(images, rows, *options[-2:])


_OP = define(
    "assemble_batch(Tensor[] images, Tensor?[] rows, Tensor? mean, Tensor? std, int padding, "
    "bool flip, Tensor(a!)? rng, ScalarType dtype, bool channels_last) -> Tensor",
    _run,
    _fake,
    tags=[torch.Tag.nondeterministic_seeded],
)
