"""Sums of squared per-sample gradients, from a layer's input and the gradient of its output."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels.curvature.layers import Use
from clkernels.ops.squares import accumulate_squares_

# The most elements of per-sample gradients, and of patches, that exist at a time, unless one
# sample's patches are more. On a CPU they should stay in the cache; a GPU wants few launches.
_WORKSPACE = {"cpu": 1 << 20}
_DEVICE_WORKSPACE = 1 << 26


def accumulate(totals: Mapping[str, Tensor], use: Use, inputs: Tensor, delta: Tensor) -> None:
    """Adds the use's share to the totals, which are by role: "weight" and "bias"."""
    dtype = next(iter(totals.values())).dtype
    inputs, delta = inputs.to(dtype), delta.to(dtype)
    if use.kind == "broadcast":
        _add_rows(totals["weight"], delta)
        return
    channels_first = use.kind in ("conv2d", "batch_norm", "instance_norm", "group_norm")

    def add_summed_over_positions(total: Tensor, gradients: Tensor) -> None:
        if channels_first:
            positions = tuple(range(2, gradients.dim()))
            _add_rows(total, gradients.sum(positions) if positions else gradients)
        else:
            _add_rows(total, gradients.reshape(len(gradients), -1, total.numel()).sum(1))

    if "bias" in totals:
        add_summed_over_positions(totals["bias"], delta)
    if "weight" not in totals:
        return
    if use.kind == "linear":
        _linear(totals["weight"], inputs, delta)
    elif use.kind == "conv2d":
        _conv2d(totals["weight"], inputs, delta, use.options)
    else:
        add_summed_over_positions(totals["weight"], _normalized(use, inputs).mul_(delta))


def _add_rows(total: Tensor, rows: Tensor) -> None:
    accumulate_squares_([total], [rows.reshape(len(rows), *total.shape)])


def _normalized(use: Use, inputs: Tensor) -> Tensor:
    """The norm layer's output before its scale and shift."""
    options = {
        key: value.to(inputs.dtype) if isinstance(value, Tensor) else value
        for key, value in use.options.items()
        if key not in ("weight", "bias")
    }
    return getattr(F, use.kind)(inputs, **options)


def _workspace(tensor: Tensor) -> int:
    return _WORKSPACE.get(tensor.device.type, _DEVICE_WORKSPACE)


def _linear(total: Tensor, inputs: Tensor, delta: Tensor) -> None:
    inputs = inputs.reshape(len(inputs), -1, inputs.shape[-1])
    total = total.view(-1, inputs.shape[-1])
    add_products(total, delta.reshape(len(delta), -1, len(total)).mT, inputs)


def add_products(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += Σ_b (left[b] @ right[b])², for left [B, out, P] and right [B, P, in]."""
    if right.shape[1] == 1:
        total.addmm_(left[:, :, 0].square().T, right[:, 0].square())
        return
    count, width = len(left), total.shape[1]
    height = max(1, min(len(total), _workspace(total) // width))
    samples = max(1, min(count, _workspace(total) // (height * width)))
    workspace = total.new_empty(samples * height * width)
    for top in range(0, len(total), height):
        rows = total[top : top + height]
        for block, seen in zip(
            left[:, top : top + height].split(samples), right.split(samples), strict=True
        ):
            products = workspace[: len(block) * rows.numel()].view(len(block), *rows.shape)
            accumulate_squares_([rows], [torch.bmm(block, seen, out=products)])


def _conv2d(total: Tensor, inputs: Tensor, delta: Tensor, options: Mapping[str, Any]) -> None:
    groups, flat = options.get("groups", 1), total.flatten(1)
    positions = math.prod(delta.shape[2:])
    per_sample = max(groups * flat.shape[1] * positions, flat.numel() if groups > 1 else 0)
    samples = max(1, _workspace(total) // per_sample)
    for images, gradients in zip(inputs.split(samples), delta.split(samples), strict=True):
        seen = patches(images, total.shape[2:], options)
        seen = seen.reshape(len(images) * groups, -1, positions).mT
        gradients = gradients.reshape(len(seen), -1, positions)
        if groups == 1:
            add_products(flat, gradients, seen)
        else:
            _add_rows(total, torch.bmm(gradients, seen).view(len(images), -1))


def patches(images: Tensor, kernel: tuple[int, ...], options: Mapping[str, Any]) -> Tensor:
    """A view [B, channels, kernel rows, kernel columns, rows, columns] of the padded images."""

    def pair(name: str, default: int) -> tuple[int, int]:
        value = options.get(name, default)
        return (value, value) if isinstance(value, int) else (value[0], value[-1])

    stride, dilation = pair("stride", 1), pair("dilation", 1)
    reach = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
    if options.get("padding") == "same":
        padding = [side for span in reversed(reach) for side in (span // 2, span - span // 2)]
    else:
        rows, columns = (0, 0) if options.get("padding") == "valid" else pair("padding", 0)
        padding = [columns, columns, rows, rows]
    windows = F.pad(images, padding) if any(padding) else images
    windows = windows.unfold(2, reach[0] + 1, stride[0]).unfold(3, reach[1] + 1, stride[1])
    return windows[..., :: dilation[0], :: dilation[1]].permute(0, 1, 4, 5, 2, 3)
