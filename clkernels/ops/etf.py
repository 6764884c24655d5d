"""Losses and predictions against fixed unit vectors, such as the vertices of a simplex ETF."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from clkernels import torch_private
from clkernels.backends.native import etf as native
from clkernels.backends.reference import etf as reference
from clkernels.backends.reference.rows import directions, product, result_dtype
from clkernels.ops import checks
from clkernels.ops.dispatch import family
from clkernels.ops.ignoring import over_tokens
from clkernels.ops.library import as_scalar, define, define_gradient, savable

_BOOL = frozenset({torch.bool})


def etf_loss(
    features: Tensor,
    vertices: Tensor,
    labels: Tensor,
    teacher: Tensor | None = None,
    *,
    align: float | Tensor = 1.0,
    distill: float | Tensor = 1.0,
    reduction: str = "mean",
    ignore_index: int | None = -100,
) -> Tensor:
    """align·½(cos(x, e_y) − 1)² + distill·½(cos(x, x_old) − 1)², the two terms of ProNC.

    The loss and its gradient come from one pass. The result is fp32 (fp64 from fp64 input).

    The gradient is held in fp32 until the backward pass, which needs one more pass over it if the
    loss was scaled. So put any factor in `align` and `distill`.

    Args:
        features: x, [B, d] or [B, T, d], not normalised. A zero row has cosine 0 and gradient 0.
        vertices: e, [K, d], taken as unit vectors.
        labels: y, [B] or [B, T], integers in 0..K−1.
        teacher: x_old, like the features, not normalised. Without it there is no second term.
        align, distill: the weights. They and the teacher get no gradient.
        reduction: "mean", "sum" or "none".
        ignore_index: rows with this label are left out. None saves a GPU the launches for that.
    """
    weights = as_scalar("align", align), as_scalar("distill", distill)
    with_gradient = features.requires_grad and torch.is_grad_enabled()
    if teacher is not None and features.dim() > 2:
        checks.check_shape("teacher", teacher, features.shape)
        teacher = teacher.flatten(0, -2)

    def loss(rows: Tensor, labels: Tensor, reduction: str) -> Tensor:
        return _LOSS(rows, vertices, labels, teacher, *weights, reduction, with_gradient)[0]

    return over_tokens(loss, features, labels, ignore_index, reduction)


def etf_classify(features: Tensor, vertices: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """argmax over k of cos(x, e_k): int64 [B]. Ties go to the lowest index.

    NaN wins, as in `argmax`. The CPU holds at most 32 MB of scores at a time.

    Args:
        features: x, [B, d].
        vertices: e, [K, d], taken as unit vectors.
        mask: bool [K] or [B, K], True where a class is allowed. A row with none gives −1.
    """
    return _CLASSIFY(features, vertices, mask)


def etf_logits(features: Tensor, vertices: Tensor) -> Tensor:
    """cos(x, e_k): [B, K] in fp32 (fp64 from fp64 input), differentiable in both arguments.

    Args:
        features: x, [B, d]. A row of zeros has cosine 0 and gradient 0.
        vertices: e, [K, d], taken as unit vectors.
    """
    return _LOGITS(features, vertices)


_KERNELS = family(reference, native, ["loss", "classify", "logits", "logits_backward"], "etf_")


def _choose(
    name: str, features: Tensor, vertices: Tensor, dtypes: set[torch.dtype]
) -> Callable[..., Any]:
    kernel = _KERNELS[name].choose(features.device, dtypes)
    # With nothing to read there is nothing to launch.
    return kernel if features.numel() and vertices.numel() else getattr(reference, name)


def _loss(
    features: Tensor,
    vertices: Tensor,
    labels: Tensor,
    teacher: Tensor | None,
    align: Tensor,
    distill: Tensor,
    reduction: str,
    with_gradient: bool,
) -> tuple[Tensor, Tensor]:
    dtypes = checks.check_matrices(features=features, vertices=vertices, teacher=teacher)
    device, shape = features.device, features.shape
    if teacher is not None:
        checks.check_shape("teacher", teacher, shape)
    checks.check_labels(labels, shape[0], vertices.shape[0], device)
    checks.check_scalar("align", align, device)
    checks.check_scalar("distill", distill, device)
    return _choose("loss", features, vertices, dtypes)(
        features,
        vertices,
        labels,
        teacher,
        (align, distill),
        checks.reduction_scale(reduction, shape[0]),
        with_gradient,
    )


def _fake_loss(
    features: Tensor, vertices: Tensor, labels: Tensor, teacher: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    names = "features vertices labels teacher align distill"
    checks.check_fake_arguments(names, (features, vertices, labels, teacher, *options))
    *_, reduction, with_gradient = options
    (rows, width), dtype = features.shape, result_dtype(features, vertices, teacher)
    return (
        features.new_empty((rows,) if reduction == "none" else (), dtype=dtype),
        features.new_empty((rows if with_gradient else 0, width), dtype=dtype),
    )


class _LossGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[..., Any], *arguments: Any) -> tuple[Tensor, Tensor]:
        loss, gradient = call(*arguments)
        *tensors, ctx.reduction, ctx.with_gradient = arguments
        ctx.save_for_backward(gradient, *savable(*tensors))
        ctx.mark_non_differentiable(gradient)
        ctx.set_materialize_grads(False)
        return loss, gradient

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 9
        gradient, features, vertices, labels, teacher, align, distill = ctx.saved_tensors
        if ctx.with_gradient and not ctx.needs_input_grad[2] and _can_pass_on(grad):
            return None, gradient, *[None] * 7
        scale = checks.reduction_scale(ctx.reduction, features.shape[0])
        grad = grad[:, None] if scale is None else grad
        by_features = by_vertices = None
        if ctx.needs_input_grad[1]:
            if torch.is_grad_enabled() or not ctx.with_gradient:  # a second derivative may follow
                weights = align.detach(), distill.detach()
                gradient = reference.loss(
                    features, vertices, labels, teacher, weights, scale, True
                )[1]
            by_features = gradient * grad
        if ctx.needs_input_grad[2]:
            unit = directions(features.to(grad.dtype))[0]
            cosine = (unit * reference.own_vertices(vertices, labels)).sum(1, keepdim=True)
            slope = (scale or 1.0) * grad * align.detach().reshape(()).to(grad.dtype) * (cosine - 1)
            rows = labels.long().clamp(0, vertices.shape[0] - 1)
            by_vertices = unit.new_zeros(vertices.shape).index_add(0, rows, slope * unit)
        return None, by_features, by_vertices, *[None] * 6


def _can_pass_on(grad: Tensor) -> bool:
    """Whether the saved gradient is the answer, and no later backward pass will need it again.

    That is so for a term that is just added to the loss. Only on the CPU is looking free.
    """
    return (
        type(grad) is Tensor
        and grad.is_cpu
        and not grad.dim()
        and torch_private.has_storage(grad)  # not batched by vmap
        and not torch_private.retains_graph()
        and not torch.is_grad_enabled()
        and grad.item() == 1
    )


def _classify(features: Tensor, vertices: Tensor, mask: Tensor | None) -> Tensor:
    dtypes = checks.check_matrices(features=features, vertices=vertices)
    if mask is not None:
        checks.check_tensor("mask", mask, features.device, _BOOL)
        checks.check_shape("mask", mask, (len(vertices),), (len(features), len(vertices)))
    return _choose("classify", features, vertices, dtypes)(
        features.detach(), vertices.detach(), mask
    )


def _fake_classify(features: Tensor, vertices: Tensor, mask: Tensor | None) -> Tensor:
    checks.check_fake_arguments("features vertices mask", (features, vertices, mask))
    return features.new_empty(features.shape[:1], dtype=torch.int64)


def _logits(features: Tensor, vertices: Tensor) -> Tensor:
    dtypes = checks.check_matrices(features=features, vertices=vertices)
    return _choose("logits", features, vertices, dtypes)(features, vertices)


def _fake_logits(features: Tensor, vertices: Tensor) -> Tensor:
    checks.check_devices({"features": [features], "vertices": [vertices]})
    dtype = result_dtype(features, vertices)
    return features.new_empty((features.shape[0], vertices.shape[0]), dtype=dtype)


def _logits_backward(grad: Tensor, features: Tensor, vertices: Tensor) -> Tensor:
    dtypes = checks.check_matrices(features=features, vertices=vertices)
    dtype = frozenset({result_dtype(features, vertices)})
    checks.check_tensor("grad", grad, features.device, dtype)
    checks.check_shape("grad", grad, (len(features), len(vertices)))
    return _choose("logits_backward", features, vertices, dtypes)(grad, features, vertices)


class _LogitsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[..., Any], features: Tensor, vertices: Tensor) -> Tensor:
        ctx.save_for_backward(*savable(features, vertices))
        return call(features, vertices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, vertices = ctx.saved_tensors
        by_features = by_vertices = None
        if ctx.needs_input_grad[1]:
            backward = reference.logits_backward if torch.is_grad_enabled() else _LOGITS_BACKWARD
            by_features = backward(grad, features, vertices)
        if ctx.needs_input_grad[2]:
            by_vertices = product(grad.T, directions(features.to(grad.dtype))[0])
        return None, by_features, by_vertices


_LOSS = define(
    "etf_loss(Tensor features, Tensor vertices, Tensor labels, Tensor? teacher, Tensor align, "
    "Tensor distill, str reduction, bool with_gradient) -> (Tensor, Tensor)",
    _loss,
    _fake_loss,
)
_CLASSIFY = define(
    "etf_classify(Tensor features, Tensor vertices, Tensor? mask) -> Tensor",
    _classify,
    _fake_classify,
)
_LOGITS = define("etf_logits(Tensor features, Tensor vertices) -> Tensor", _logits, _fake_logits)
_LOGITS_BACKWARD = define(
    "etf_logits_backward(Tensor grad, Tensor features, Tensor vertices) -> Tensor",
    _logits_backward,
    lambda grad, features, _vertices: grad.new_empty(features.shape),
)
define_gradient(_LOSS, _loss, _LossGradient)
define_gradient(_LOGITS, _logits, _LogitsGradient)
