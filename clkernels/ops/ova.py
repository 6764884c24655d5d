"""KOPPA's one-versus-all head: p_c = sigmoid(x/‖x‖ · (w_in − w_out) / temperature)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from clkernels.backends.native import ova as native
from clkernels.backends.reference import ova as reference
from clkernels.backends.reference.rows import result_dtype
from clkernels.ops import checks
from clkernels.ops.dispatch import family
from clkernels.ops.ignoring import over_tokens
from clkernels.ops.library import as_scalar, define, define_gradient, plain_gradients, savable
from clkernels.ops.linear import linear

_KERNELS = family(reference, native, ["scores", "loss", "predict"], "ova_")


def ova_scores(
    features: Tensor,
    weight: Tensor,
    task_sizes: Sequence[int],
    *,
    temperature: float | Tensor = 0.05,
) -> Tensor:
    """s_t = the largest p_c among task t's classes: [B, T] in fp32 (fp64 from fp64 input).

    Args:
        features: x, [B, d], not normalised. A row of zeros has p_c = ½ and gradient 0.
        weight: [C, 2, d], each class's "in" row and then its "out" row.
        task_sizes: each task's number of classes, in their order. They add up to C.
        temperature: positive. It gets no gradient.
    """
    return _SCORES(features, weight, list(task_sizes), as_scalar("temperature", temperature))


def ova_loss(
    features: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    temperature: float | Tensor = 0.05,
    positive: float | Tensor = 0.6,
    reduction: str = "mean",
    ignore_index: int | None = -100,
) -> Tensor:
    """−positive·log p_y − (1 − positive)·Σ_{c≠y} log(1 − p_c), in fp32 (fp64 from fp64 input).

    Args:
        features, weight, temperature: as for `ova_scores`. Features may also be [B, T, d].
        labels: y, [B] or [B, T], integers in 0..C−1.
        positive: between 0 and 1. It gets no gradient.
        reduction: "mean", "sum" or "none".
        ignore_index: rows with this label are left out. None saves a GPU the launches for that.
    """
    scalars = as_scalar("temperature", temperature), as_scalar("positive", positive)

    def loss(rows: Tensor, labels: Tensor, reduction: str) -> Tensor:
        return _LOSS(rows, weight, labels, *scalars, reduction)[0]

    return over_tokens(loss, features, labels, ignore_index, reduction)


def ova_predict(
    features: Tensor,
    weight: Tensor,
    logits: Tensor,
    task_sizes: Sequence[int],
    *,
    temperature: float | Tensor = 0.05,
) -> Tensor:
    """argmax over c of logit_c + log s_task(c), for each sample alone: int64 [B].

    It works in log space, so scores that underflow still decide. NaN wins, as in `argmax`.

    Args:
        features, weight, task_sizes, temperature: as for `ova_scores`.
        logits: [B, C], from the tasks' own heads. Ties go to the lowest index.
    """
    scalar = as_scalar("temperature", temperature)
    return _PREDICT(features, weight, logits, list(task_sizes), scalar)


def _choose(
    name: str, features: Tensor, weight: Tensor, temperature: Tensor, logits: Tensor | None = None
) -> Callable[..., Any]:
    device = features.device
    dtypes = checks.check_floats(device, features=features, weight=weight, logits=logits)
    checks.check_dimensions("features", features, batch=None, width=None)
    checks.check_dimensions("weight", weight, classes=None, sides=2, width=features.shape[1])
    checks.check_scalar("temperature", temperature, device, least=torch.finfo(torch.float32).tiny)
    kernel = _KERNELS[name].choose(device, dtypes)
    return kernel if features.numel() and weight.numel() else getattr(reference, name)


def _check_tasks(task_sizes: list[int], classes: int) -> None:
    if min(task_sizes, default=1) < 1:
        raise ValueError(f"task_sizes holds {min(task_sizes)}, but a task has at least one class")
    if sum(task_sizes) != classes:
        raise ValueError(
            f"task_sizes adds up to {sum(task_sizes)} classes, but weight has {classes}"
        )


def _empty(features: Tensor, weight: Tensor, *shape: int) -> Tensor:
    return features.new_empty(shape, dtype=result_dtype(features, weight))


def _scores(features: Tensor, weight: Tensor, task_sizes: list[int], temperature: Tensor) -> Tensor:
    kernel = _choose("scores", features, weight, temperature)
    _check_tasks(task_sizes, len(weight))
    return kernel(features, weight, task_sizes, temperature)


def _predict(
    features: Tensor, weight: Tensor, logits: Tensor, task_sizes: list[int], temperature: Tensor
) -> Tensor:
    kernel = _choose("predict", features, weight, temperature, logits)
    checks.check_shape("logits", logits, (len(features), len(weight)))
    _check_tasks(task_sizes, len(weight))
    return kernel(features.detach(), weight.detach(), logits.detach(), task_sizes, temperature)


def _loss(
    features: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: Tensor,
    positive: Tensor,
    reduction: str,
) -> tuple[Tensor, ...]:
    kernel = _choose("loss", features, weight, temperature)
    checks.check_labels(labels, len(features), len(weight), features.device)
    checks.check_scalar("positive", positive, features.device, least=0)
    if positive.is_cpu and float(positive) > 1:
        raise ValueError(f"positive must be at most 1, not {float(positive)}")
    scale = checks.reduction_scale(reduction, len(features))
    return kernel(features, weight, labels, temperature, positive, scale)


def _fake_scores(*arguments: Any) -> Tensor:
    checks.check_fake_arguments("features weight task_sizes temperature", arguments)
    features, weight, task_sizes, _ = arguments
    return _empty(features, weight, features.shape[0], len(task_sizes))


def _fake_predict(*arguments: Any) -> Tensor:
    checks.check_fake_arguments("features weight logits task_sizes temperature", arguments)
    return arguments[0].new_empty(arguments[0].shape[:1], dtype=torch.int64)


def _fake_loss(*arguments: Any) -> tuple[Tensor, ...]:
    checks.check_fake_arguments("features weight labels temperature positive", arguments)
    features, weight, *options = arguments
    rows = features.shape[0]
    shapes = (rows,) if options[-1] == "none" else (), (rows, weight.shape[0]), (rows, 1)
    return tuple(_empty(features, weight, *shape) for shape in shapes)


class _ScoresGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[..., Any], *arguments: Any) -> Tensor:
        features, weight, ctx.task_sizes, temperature = arguments
        ctx.save_for_backward(*savable(features, weight, temperature))
        return call(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, temperature = ctx.saved_tensors

        def scores(features: Tensor, weight: Tensor) -> Tensor:
            return reference.scores(features, weight, ctx.task_sizes, temperature)

        return None, *plain_gradients(scores, inputs, ctx.needs_input_grad[1:3], grad), None, None


class _LossGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[..., Any], *arguments: Any) -> tuple[Tensor, ...]:
        loss, *parts = call(*arguments)
        *tensors, ctx.reduction = arguments
        ctx.save_for_backward(*parts, *savable(*tensors))
        ctx.mark_non_differentiable(*parts)
        ctx.set_materialize_grads(False)
        return loss, *parts

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 7
        slopes, along, features, weight, labels, temperature, positive = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative may follow
            scale = checks.reduction_scale(ctx.reduction, features.shape[0])
            slopes, along = reference.loss(features, weight, labels, temperature, positive, scale)[
                1:
            ]
        grad = grad[:, None] if ctx.reduction == "none" else grad
        slopes, features = slopes * grad, features.to(slopes.dtype)
        by_features = by_weight = None
        with torch.autocast(features.device.type, enabled=False):
            if ctx.needs_input_grad[1]:
                pulled = linear(slopes, reference.differences(weight, slopes.dtype).T)
                by_features = pulled.addcmul_(along * grad, features, value=-1)
            if ctx.needs_input_grad[2]:
                inside = linear(slopes.T, features.T)
                by_weight = torch.stack([inside, -inside], 1)
        return None, by_features, by_weight, *[None] * 4


_SCORES = define(
    "ova_scores(Tensor features, Tensor weight, SymInt[] task_sizes, Tensor temperature) -> Tensor",
    _scores,
    _fake_scores,
)
_LOSS = define(
    "ova_loss(Tensor features, Tensor weight, Tensor labels, Tensor temperature, Tensor positive, "
    "str reduction) -> (Tensor, Tensor, Tensor)",
    _loss,
    _fake_loss,
)
_PREDICT = define(
    "ova_predict(Tensor features, Tensor weight, Tensor logits, SymInt[] task_sizes, "
    "Tensor temperature) -> Tensor",
    _predict,
    _fake_predict,
)
define_gradient(_SCORES, _scores, _ScoresGradient)
define_gradient(_LOSS, _loss, _LossGradient)
