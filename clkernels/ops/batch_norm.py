"""Batch normalisation in training mode over segments of a batch, with a residual sum and a ReLU."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from clkernels.backends import triton
from clkernels.backends.native import batch_norm as native
from clkernels.backends.native import fast_checks
from clkernels.backends.reference import batch_norm as reference
from clkernels.backends.reference.batch_norm import Layer, Running
from clkernels.backends.reference.rows import result_dtype
from clkernels.ops import checks, layout, replacing
from clkernels.ops.dispatch import Kernels
from clkernels.ops.library import define, define_gradient, plain_gradients, savable

_COUNTER = frozenset({torch.int64})
_FORWARD_KERNELS, _BACKWARD_KERNELS = (
    Kernels(
        op,
        {
            "reference": getattr(reference, function),
            "cpu": getattr(native, function),
            "triton": triton.on_demand("batch_norm", function),
        },
    )
    for op, function in (
        ("segment_batch_norm", "forward"),
        ("segment_batch_norm_backward", "backward"),
    )
)


def segment_batch_norm(
    inputs: Tensor,
    sizes: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    num_batches_tracked: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    relu: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """relu(batch_norm(inputs) + residual), as if each segment of the batch were passed alone.

    Args:
        inputs: [B, C, ...].
        sizes: the samples in each of the consecutive segments. They add up to B.
        weight, bias: [C].
        running_mean, running_var: [C]. They are updated in place, once for each segment in order.
        num_batches_tracked: an int64 scalar, to which the number of segments is added.
        residual: of the shape and dtype of `inputs`.
        relu: whether to apply the ReLU.
        momentum: the share of a segment in the running statistics. With None they are the plain
            average of all batches that `num_batches_tracked` has counted.
        eps: is added to the variance.
    """
    running = running_mean, running_var, num_batches_tracked
    arguments = inputs, residual, weight, bias, *running, sizes, relu, momentum, eps
    if not torch.compiler.is_compiling() and _is_ordinary(*arguments):
        return replacing.call(_FORWARD, _Gradient, _unchecked, *arguments)[0]
    return _FORWARD(*arguments)[0]


def _is_ordinary(inputs: Tensor, residual: Tensor | None, *arguments: Any) -> bool:
    """Whether this is the usual training call on the CPU, which passes every check of the op."""
    *vectors, batches, sizes, _, momentum, eps = arguments
    shape = inputs.shape
    return bool(
        replacing.are_plain(inputs, residual, *vectors)
        and replacing.are_plain(batches, dtype=torch.int64)
        and batches is not None
        and not batches.dim()
        and len(shape) > 2
        and _are_vectors(vectors, shape[1])
        and fast_checks.apart(1, vectors[2:], vectors[:2])
        and sum(sizes) == shape[0]
        and min(sizes) * shape[2] > 1
        and _dense(inputs) is inputs
        and (residual is None or _is_alike(residual, inputs))
        and momentum is not None
        and 0 <= momentum + eps < math.inf
        and eps >= 0
        and _FORWARD_KERNELS.serves_cpu()
    )


def _are_vectors(vectors: Sequence[Tensor | None], channels: int) -> bool:
    given = [vector for vector in vectors if vector is not None]
    return fast_checks.shapes(given) == [(channels,)] * len(vectors)


def _is_alike(tensor: Tensor, inputs: Tensor) -> bool:
    return tensor.shape == inputs.shape and tensor.stride() == inputs.stride()


def _unchecked(inputs: Tensor, residual: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    weight, bias, mean, variance, batches, sizes, relu, momentum, eps = arguments
    output, layer = torch.empty_like(inputs), Layer(sizes, weight, bias, relu)
    running = Running(mean, variance, batches, momentum)
    return output, _FORWARD_KERNELS.on_cpu()(output, inputs, residual, layer, running, eps)


def has_kernel(inputs: Tensor) -> bool:
    """Whether a fused kernel serves such inputs. The reference is slower than torch's own layer."""
    return _FORWARD_KERNELS.is_fused(inputs.device, inputs.dtype)


def _forward(
    inputs: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    sizes: list[int],
    relu: bool,
    momentum: float | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    vectors = {
        "weight": weight,
        "bias": bias,
        "running_mean": running_mean,
        "running_var": running_var,
    }
    dtypes = _check(inputs, sizes, {"residual": residual}, vectors)
    _check_running(inputs.device, running_mean, running_var, batches, momentum)
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and at least 0, not {eps}")
    wide = torch.float64 if torch.float64 in dtypes else torch.float32
    running, kept = None, []
    if running_mean is not None and running_var is not None:
        kept = [running_mean, running_var]
        written = {"running_mean": kept[:1], "running_var": kept[1:]}
        read = {"inputs": inputs, "residual": residual, "weight": weight, "bias": bias}
        layout.check_no_overlap(written, {k: [t] for k, t in read.items() if t is not None})
        running = Running(_vector(kept[0], wide), _vector(kept[1], wide), batches, momentum)
    kernel = _FORWARD_KERNELS.choose(inputs.device, dtypes)
    inputs = _dense(inputs)
    output, layer = torch.empty_like(inputs), _layer(inputs, sizes, weight, bias, relu, wide)
    statistics = kernel(output, inputs, _like(residual, inputs), layer, running, eps)
    for original, staged in zip(kept, running or (), strict=False):
        if staged is not original:
            original.data.copy_(staged)  # type: ignore[arg-type]
    return output, statistics


def _backward(
    grad: Tensor,
    inputs: Tensor,
    output: Tensor | None,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    sizes: list[int],
    relu: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the inputs, the residual, the weight and the bias.

    `output` is given where the ReLU followed a residual sum. Otherwise the second result is empty.
    """
    alike, vectors = {"grad": grad, "output": output}, {"weight": weight, "bias": bias}
    dtypes = _check(inputs, sizes, alike, vectors)
    wide = torch.float64 if torch.float64 in (*dtypes, statistics.dtype) else torch.float32
    checks.check_tensor("statistics", statistics, inputs.device, frozenset({wide}))
    checks.check_shape("statistics", statistics, (len(sizes), 2, inputs.shape[1]))
    kernel = _BACKWARD_KERNELS.choose(inputs.device, dtypes | {wide})
    inputs = _dense(inputs)
    layer = _layer(inputs, sizes, weight, bias, relu, wide)
    grad, output = _like(grad, inputs), _like(output, inputs)
    return _gradients(kernel, grad, inputs, output, statistics.contiguous(), layer)


def _gradients(
    kernel: Callable[..., Any],
    grad: Tensor,
    inputs: Tensor,
    output: Tensor | None,
    statistics: Tensor,
    layer: Layer,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    input_grad = torch.empty_like(inputs)
    residual_grad = inputs.new_empty(0) if output is None else torch.empty_like(inputs)
    masked = None if output is None else residual_grad
    weight_grad, bias_grad = kernel(input_grad, masked, grad, inputs, output, statistics, layer)
    return input_grad, residual_grad, weight_grad, bias_grad


def _ordinary_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`_backward` after an ordinary call. Hooks or `.data` may have changed what that has saved."""
    inputs, output, statistics, weight, bias, sizes, relu = arguments
    if not (
        replacing.stays_direct(_BACKWARD_KERNELS, grad, inputs, output, statistics)
        and _is_alike(grad, inputs)
        and _dense(inputs) is inputs
        and (output is None or _is_alike(output, inputs))
        and statistics.is_contiguous()
        and _are_vectors([weight, bias], grad.shape[1])
    ):
        return _BACKWARD(grad, *arguments)
    layer = Layer(sizes, weight, bias, relu)
    return _gradients(_BACKWARD_KERNELS.on_cpu(), grad, inputs, output, statistics, layer)


def _check(
    inputs: Tensor,
    sizes: list[int],
    alike: dict[str, Tensor | None],
    vectors: dict[str, Tensor | None],
) -> set[torch.dtype]:
    """`alike` must match the inputs, and `vectors` their channels. Returns all dtypes."""
    dtypes = checks.check_floats(inputs.device, inputs=inputs, **alike, **vectors)
    shape = inputs.shape
    if len(shape) < 2 or not shape[1]:
        raise ValueError(f"inputs has shape {tuple(shape)}, but must be [batch, channels, ...]")
    if not sizes or sum(sizes) != shape[0]:
        raise ValueError(f"sizes {tuple(sizes)} must add up to the batch size, {shape[0]}")
    if min(sizes) * math.prod(shape[2:]) < 2:
        raise ValueError(
            f"sizes {tuple(sizes)} leave a segment of inputs {tuple(shape)} fewer than two values "
            "for each channel, which have no variance"
        )
    for name, tensor in alike.items():
        if tensor is not None:
            checks.check_shape(name, tensor, shape)
            if tensor.dtype != inputs.dtype:
                raise TypeError(f"{name} is {tensor.dtype}, but inputs is {inputs.dtype}")
    for name, tensor in vectors.items():
        if tensor is not None:
            checks.check_shape(name, tensor, shape[1:2])
    return dtypes


def _check_running(
    device: torch.device,
    mean: Tensor | None,
    variance: Tensor | None,
    batches: Tensor | None,
    momentum: float | None,
) -> None:
    if (mean is None) != (variance is None):
        raise ValueError("running_mean and running_var must be given together")
    if batches is not None:
        if mean is None:
            raise ValueError("num_batches_tracked needs running_mean and running_var")
        checks.check_tensor("num_batches_tracked", batches, device, _COUNTER)
        checks.check_shape("num_batches_tracked", batches, (), (1,))
    elif mean is not None and momentum is None:
        raise ValueError("without a momentum, the running statistics need num_batches_tracked")
    if momentum is not None and not math.isfinite(momentum):
        raise ValueError(f"momentum must be finite, not {momentum}")


def _dense(inputs: Tensor) -> Tensor:
    """The inputs if they are contiguous or have their channels last, and else a contiguous copy."""
    is_usual = inputs.is_contiguous(memory_format=torch.channels_last) or inputs.is_contiguous()
    if is_usual or inputs.movedim(1, -1).is_contiguous():
        return inputs
    return inputs.contiguous()


def _like(tensor: Any, inputs: Tensor) -> Any:
    return None if tensor is None else layout.laid_out_like([tensor], [inputs])[0]


def _vector(vector: Tensor, dtype: torch.dtype) -> Tensor:
    return (vector if vector.dtype is dtype else vector.to(dtype)).contiguous()


def _layer(
    inputs: Tensor,
    sizes: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    relu: bool,
    dtype: torch.dtype,
) -> Layer:
    channels = inputs.shape[1]
    weight = inputs.new_ones(channels, dtype=dtype) if weight is None else _vector(weight, dtype)
    bias = inputs.new_zeros(channels, dtype=dtype) if bias is None else _vector(bias, dtype)
    return Layer(sizes, weight, bias, relu)


def _fake_forward(inputs: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    names = "inputs residual weight bias running_mean running_var num_batches_tracked"
    checks.check_fake_arguments(names, (inputs, *arguments))
    shape, dtype = (len(arguments[6]), 2, inputs.shape[1]), result_dtype(inputs, *arguments[:5])
    return torch.empty_like(_dense(inputs)), inputs.new_empty(shape, dtype=dtype)


def _fake_backward(
    grad: Tensor, inputs: Tensor, output: Tensor | None, statistics: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    names = "grad inputs output statistics weight bias"
    checks.check_fake_arguments(names, (grad, inputs, output, statistics, *arguments))
    inputs = _dense(inputs)
    residual_grad = inputs.new_empty(0) if output is None else torch.empty_like(inputs)
    vectors = (statistics.new_empty(inputs.shape[1]) for _ in range(2))
    return torch.empty_like(inputs), residual_grad, *vectors


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[..., Any], *arguments: Any) -> tuple[Tensor, Tensor]:
        output, statistics = call(*arguments)
        inputs, residual, weight, bias, *_, ctx.sizes, ctx.relu, _, ctx.eps = arguments
        # The output is kept only if the ReLU's mask cannot be computed from the inputs. So an
        # in-place activation may follow a plain normalisation, as it may in torch.
        mask = output if ctx.relu and residual is not None else None
        ctx.save_for_backward(mask, statistics, *savable(inputs, weight, bias))
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        ctx.is_direct = call is _unchecked
        return output, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 12
        output, statistics, inputs, weight, bias = ctx.saved_tensors
        needed = ctx.needs_input_grad[1:5]
        if torch.is_grad_enabled():  # a second derivative may follow
            grads = _differentiable_gradients(ctx, grad, output, [inputs, weight, bias])
        else:
            arguments = grad, inputs, output, statistics, weight, bias, ctx.sizes, ctx.relu
            backward = _ordinary_backward if ctx.is_direct else _BACKWARD
            by_inputs, by_residual, *by_vectors = backward(*arguments)
            grads = [by_inputs, grad if output is None else by_residual, *by_vectors]
        wanted = (g if is_needed else None for g, is_needed in zip(grads, needed, strict=True))
        return None, *wanted, *[None] * 7


def _differentiable_gradients(
    ctx: Any, grad: Tensor, output: Tensor | None, tensors: list[Any]
) -> list[Tensor | None]:
    """The gradients of the inputs, the residual, the weight and the bias, in plain torch."""

    def normalized(inputs: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        result = reference.differentiable(inputs, weight, bias, ctx.sizes, ctx.eps)
        return (result.relu() if ctx.relu and output is None else result).to(inputs.dtype)

    if output is not None:
        grad = grad.masked_fill(output <= 0, 0)
    needed = [ctx.needs_input_grad[index] for index in (1, 3, 4)]
    by_inputs, *by_vectors = plain_gradients(normalized, tensors, needed, grad)
    return [by_inputs, grad, *by_vectors]


_FORWARD = define(
    "segment_batch_norm(Tensor inputs, Tensor? residual, Tensor? weight, Tensor? bias, "
    "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? num_batches_tracked, "
    "SymInt[] sizes, bool relu, float? momentum, float eps) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
)
_BACKWARD = define(
    "segment_batch_norm_backward(Tensor grad, Tensor inputs, Tensor? output, Tensor statistics, "
    "Tensor? weight, Tensor? bias, SymInt[] sizes, bool relu) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
define_gradient(_FORWARD, _forward, _Gradient)
