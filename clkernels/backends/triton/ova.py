"""Launching the one-versus-all kernels: one product, then one program a sample."""

import itertools

import torch
from torch import Tensor

from clkernels.backends.reference.ova import differences
from clkernels.backends.triton import ova_kernels as kernels
from clkernels.backends.triton.launching import launch, passed, row_constants, strided
from clkernels.backends.triton.product import product

# Tasks and classes of a task at a time. Ten tasks of twenty take one step.
_TASKS, _CLASSES = 16, 32
_LOSS_CLASSES = 256


def _products(features: Tensor, weight: Tensor) -> Tensor:
    return product(features, differences(weight).T)


def _boundaries(task_sizes: list[int], device: torch.device) -> Tensor:
    """Made on the device, a run of equal tasks at a time: a graph cannot copy from the host."""
    bounds = torch.empty(len(task_sizes) + 1, dtype=torch.int64, device=device)
    task = start = 0
    for size, run in itertools.groupby(task_sizes):
        count = len(list(run))
        torch.arange(start, start + size * count + 1, size, out=bounds[task : task + count + 1])
        task, start = task + count, start + size * count
    return bounds


def _route(
    features: Tensor,
    weight: Tensor,
    logits: Tensor | None,
    task_sizes: list[int],
    temperature: Tensor,
    out: Tensor,
) -> Tensor:
    launch(
        kernels.route_kernel,
        len(features),
        *strided(features, features if logits is None else logits),
        _products(features, weight),
        _boundaries(task_sizes, features.device),
        out,
        len(weight),
        len(task_sizes),
        max(task_sizes),
        passed(temperature, features.device),
        TASKS=_TASKS,
        CLASSES=_CLASSES,
        PREDICTS=logits is not None,
        TEMPERATURE_ON_DEVICE=temperature.device == features.device,
        **row_constants(features.shape[1]),
    )
    return out


def scores(features: Tensor, weight: Tensor, task_sizes: list[int], temperature: Tensor) -> Tensor:
    out = features.new_empty(len(features), len(task_sizes), dtype=torch.float32)
    return _route(features, weight, None, task_sizes, temperature, out)


def predict(
    features: Tensor, weight: Tensor, logits: Tensor, task_sizes: list[int], temperature: Tensor
) -> Tensor:
    out = features.new_empty(len(features), dtype=torch.int64)
    return _route(features, weight, logits, task_sizes, temperature, out)


def loss(
    features: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: Tensor,
    positive: Tensor,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    slopes, device = _products(features, weight), features.device
    losses, along = slopes.new_empty(len(features)), slopes.new_empty(len(features), 1)
    launch(
        kernels.loss_kernel,
        len(features),
        *strided(features),
        labels,
        labels.stride(0),
        slopes,
        losses,
        along,
        len(weight),
        passed(temperature, device),
        passed(positive, device),
        1.0 if scale is None else scale,
        CLASSES=_LOSS_CLASSES,
        TEMPERATURE_ON_DEVICE=temperature.device == device,
        POSITIVE_ON_DEVICE=positive.device == device,
        **row_constants(features.shape[1]),
    )
    return losses if scale is None else losses.sum(), slopes, along
