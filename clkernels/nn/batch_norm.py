"""Running torch's BatchNorm layers on several batches in one pass, and fused with what follows."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from clkernels import torch_private
from clkernels.ops.batch_norm import has_kernel, segment_batch_norm
from clkernels.torch_private import BatchNorm

# Within `batch_segments` a layer has these attributes, beside a `forward` of its instance: the
# sizes of the segments, and the `forward` that the instance had before, which is usually None.
_SIZES, _REPLACED = "_clkernels_segment_sizes", "_clkernels_replaced_forward"


@contextlib.contextmanager
def batch_segments(model: nn.Module, sizes: Sequence[int]) -> Iterator[None]:
    """Within the block, the model's BatchNorm layers normalise each segment of a batch on its own.

    One pass over the concatenated batches then gives the outputs, the gradients and the running
    statistics of one pass for each batch, in their order:

        with ck.nn.batch_segments(model, [len(new), len(replayed)]):
            logits = model(torch.cat([new, replayed]))

    The layers' parameters, buffers and hooks stay as they are, and so does a layer in eval mode
    that has running statistics. A layer with a `forward` of its own, such as `SyncBatchNorm`, is
    called once for each segment. The backward pass may follow the block, unless activation
    checkpointing repeats the forward pass in it: that raises outside a block.

    Each segment needs two values for each channel. TorchScript layers are refused. The op behind
    this is `torch.ops.clkernels.segment_batch_norm`, whose `momentum` and `eps` are plain floats.

    Args:
        model: a module whose BatchNorm layers get the samples along their first dimension.
        sizes: the number of samples in each of the consecutive segments.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    sizes, layers = _checked_sizes(sizes), []
    for module in model.modules():
        if isinstance(module, BatchNorm):
            layers.append(module)
        elif isinstance(module, torch.jit.ScriptModule) and hasattr(module, "running_mean"):
            raise TypeError("a TorchScript BatchNorm cannot take segments: pass the Python model")
    names = "forward", _SIZES, _REPLACED
    before = [
        {name: vars(layer)[name] for name in names if name in vars(layer)} for layer in layers
    ]
    try:
        for layer in layers:
            state = vars(layer)
            state.setdefault(_REPLACED, state.get("forward"))
            state[_SIZES], state["forward"] = sizes, types.MethodType(_segmented_forward, layer)
        yield
    finally:
        for layer, earlier in zip(layers, before, strict=True):
            for name in names:
                vars(layer).pop(name, None)
            vars(layer).update(earlier)


def batch_norm_act(
    norm: nn.Module,
    inputs: Tensor,
    activation: Callable[[Tensor], Tensor] | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(norm(inputs) + residual), as one op where that is possible and quicker.

    A BatchNorm layer in training mode is fused with the sum and with an `nn.ReLU`, and follows
    `batch_segments`. Every other layer or activation is simply called, as is one that has hooks.
    Outside `batch_segments` only eager code on the CPU is fused, where it is known to be quicker.

    Args:
        norm: a normalisation layer.
        inputs: its input, [B, C, ...].
        activation: a module or a function, or None for none.
        residual: is added before the activation.
    """
    sizes = getattr(norm, _SIZES, None)
    if (
        isinstance(norm, BatchNorm)
        and _can_fuse(norm, inputs)
        and (sizes is not None or (inputs.is_cpu and not torch.compiler.is_compiling()))
        and not torch_private.has_hooks(norm)
        and (residual is None or (residual.shape, residual.dtype) == (inputs.shape, inputs.dtype))
    ):
        relu = type(activation) is nn.ReLU and not torch_private.has_hooks(activation)
        outputs = _fused(norm, inputs, sizes or inputs.shape[:1], residual, relu)
        return outputs if relu or activation is None else activation(outputs)
    outputs = norm(inputs) if residual is None else norm(inputs) + residual
    return outputs if activation is None else activation(outputs)


def _checked_sizes(sizes: Sequence[int]) -> tuple[int, ...]:
    try:
        checked = tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"sizes must be a list of integers, not {sizes!r}") from None
    if not checked or min(checked) < 1:
        raise ValueError(f"sizes must hold one or more positive numbers, not {checked}")
    return checked


def _segmented_forward(norm: BatchNorm, input: Tensor, *more: Any, **keywords: Any) -> Tensor:
    """A layer's `forward` within `batch_segments`. Its first argument has torch's name."""
    forward = getattr(norm, _REPLACED) or functools.partial(type(norm).forward, norm)
    if not _uses_batch_statistics(norm):
        return forward(input, *more, **keywords)
    sizes = getattr(norm, _SIZES)
    if more or keywords:
        raise TypeError(f"batch_segments cannot split the further arguments of {norm}")
    if _can_fuse(norm, input):
        return _fused(norm, input, sizes, None, False)
    _check_batch(input, sizes)
    _guard_checkpoint(norm)
    return torch.cat([forward(segment) for segment in input.split(sizes)])


def _uses_batch_statistics(norm: BatchNorm) -> bool:
    return norm.training or norm.running_mean is None


def runs_torchs_forward(norm: BatchNorm) -> bool:
    """Whether neither the layer's class nor the layer itself has a `forward` of its own."""
    state = vars(norm)
    replaced = state[_REPLACED] if _SIZES in state else state.get("forward")
    return replaced is None and type(norm).forward is BatchNorm.forward


def _can_fuse(norm: BatchNorm, inputs: Tensor) -> bool:
    """Whether the op computes what the layer's `forward` would, and can be differentiated here."""
    return (
        _uses_batch_statistics(norm)
        and runs_torchs_forward(norm)
        and type(inputs) is Tensor
        and inputs.numel() > 0
        and not torch_private.in_forward_mode()
        and not torch_private.in_func_transform()
        and not torch.jit.is_tracing()  # a traced model should run without clkernels
        and (torch.compiler.is_compiling() or has_kernel(inputs))
    )


def _fused(
    norm: BatchNorm, inputs: Tensor, sizes: Sequence[int], residual: Tensor | None, relu: bool
) -> Tensor:
    torch_private.check_input_dimensions(norm, inputs)
    _check_batch(inputs, sizes)
    _guard_checkpoint(norm)
    tracks = norm.training and norm.track_running_stats and norm.running_mean is not None
    running = (norm.running_mean, norm.running_var, norm.num_batches_tracked) if tracks else ()
    return segment_batch_norm(
        inputs,
        sizes,
        norm.weight,
        norm.bias,
        *running,
        residual=residual,
        relu=relu,
        momentum=norm.momentum,
        eps=norm.eps,
    )


def _guard_checkpoint(norm: BatchNorm) -> None:
    """Makes a reentrant checkpoint refuse to repeat this pass without its segments.

    With the other kind of checkpoint, torch notices by itself that the passes differ.
    """
    sizes = getattr(norm, _SIZES, ())
    if not sizes[1:] or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return

    def check(_: Any) -> None:
        if getattr(norm, _SIZES, None) != sizes:
            raise RuntimeError(
                "a checkpoint would repeat the model's pass without its segments, which gives a "
                "wrong gradient: call backward within the batch_segments block"
            )

    for node in torch_private.running_functions():
        node.register_prehook(check)


def _check_batch(inputs: Tensor, sizes: Sequence[int]) -> None:
    if inputs.shape[0] != sum(sizes):
        raise ValueError(
            f"batch_segments has sizes {tuple(sizes)}, but a BatchNorm layer got inputs of shape "
            f"{tuple(inputs.shape)}: their first dimension must be the {sum(sizes)} samples"
        )
