"""The diagonal Fisher of any module."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from clkernels.curvature import closed_forms
from clkernels.curvature.layers import Taps, Use
from clkernels.curvature.samples import (
    Batches,
    Targets,
    check_kind,
    logits_of,
    measuring,
    read_batches,
)
from clkernels.ops.squares import accumulate_squares_


def diagonal_fisher(
    model: nn.Module,
    batches: Batches,
    *,
    kind: str = "sampled",
    generator: torch.Generator | None = None,
) -> dict[str, Tensor]:
    """F = the mean over samples of (∇ log p(y | x))², each sample's gradient squared on its own.

    The model runs in eval mode and is left as it was: its state, its mode and its `.grad`.

    Args:
        model: maps a batch of inputs to logits [B, C].
        batches: yields (inputs, labels); read once, and moved to the model's device.
        kind: "sampled" draws y from the model; "empirical" takes the true label; "weighted" is
            the empirical one times p(y | x); "exact" sums over classes, one backward pass each.
        generator: draws the sampled labels.

    Returns:
        For each parameter that requires a gradient, its name and a tensor of its shape and memory
        order, in fp32 (fp64 for an fp64 parameter).
    """
    check_kind(kind)
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    if not params:
        return {}
    device = next(iter(params.values())).device
    totals = {
        name: param.new_zeros(param.shape, dtype=torch.promote_types(param.dtype, torch.float32))
        for name, param in params.items()
    }
    count = 0
    with measuring(model, device):
        for inputs, labels in read_batches(batches, device):
            if count == 0:
                batched = _with_closed_forms(model, params, inputs)
            count += len(inputs)
            collector = _Collector(totals)
            with Taps(batched or {}, len(inputs), collector.receive) as taps:
                logits = _logits(model, inputs, together=batched is not None)
            targets = Targets(kind, logits, labels, generator)
            collector.covered = taps.covered(logits)
            if collector.covered:
                for gradient in targets.logit_gradients():
                    taps.backward(logits, gradient)
            del logits  # frees the graph before the next one is built
            rest = [name for name in params if name not in collector.covered]
            if rest:
                _one_by_one(model, inputs, targets, [(params[n], totals[n]) for n in rest])
    if count == 0:
        raise ValueError("batches yielded no samples")
    return {name: _mean(totals.pop(name), count, params[name]) for name in params}


class _Collector:
    def __init__(self, totals: Mapping[str, Tensor]) -> None:
        self.totals = totals
        self.covered: set[str] = set()

    def receive(self, use: Use, inputs: Tensor, delta: Tensor) -> None:
        totals = {role: self.totals[n] for role, n in use.names.items() if n in self.covered}
        if totals and delta.numel() and inputs.numel():
            closed_forms.accumulate(totals, use, inputs, delta)


def _with_closed_forms(
    model: nn.Module, params: Mapping[str, Tensor], inputs: Tensor
) -> dict[str, Tensor] | None:
    """The parameters whose layers keep each sample in its own row. None if samples interact.

    A first dimension can equal the batch size by chance: a sequence's length, say. So a small
    batch of another size is tried, in which only the first sample's logits send a gradient back.
    """
    size = 3 if len(inputs) == 2 else 2
    mixed: set[str] = set()
    interacts = False

    def inspect(use: Use, _inputs: Tensor, delta: Tensor) -> None:
        nonlocal interacts
        interacts |= bool(use.options.get("training"))  # BatchNorm without running statistics
        if delta[1:].any():
            mixed.update(use.names.values())

    trial = inputs[torch.arange(size) % len(inputs)]
    if trial.is_floating_point():
        trial.requires_grad_()
    try:
        with Taps(params, size, inspect) as taps:
            # A clone, since a model may change its input in place.
            logits = logits_of(model, trial.clone())
        gradient = torch.zeros_like(logits)
        gradient[0] = torch.linspace(1, 2, logits.shape[1])
        leaves = [taps.probe, trial] if trial.requires_grad else [taps.probe]
        if logits.requires_grad:
            found = torch.autograd.grad(logits, leaves, gradient, allow_unused=True)[-1]
            interacts |= found is not None and bool(found[1:].any())
    except RuntimeError:
        # Activation checkpointing cannot be tapped. A broken model fails again, sample by sample.
        return None
    return None if interacts else {name: params[name] for name in taps.covered(logits) - mixed}


def _logits(model: nn.Module, inputs: Tensor, *, together: bool) -> Tensor:
    if together:
        return logits_of(model, inputs)
    with torch.no_grad():
        return torch.cat([logits_of(model, sample) for sample in inputs.split(1)])


def _one_by_one(
    model: nn.Module, inputs: Tensor, targets: Targets, pairs: list[tuple[Tensor, Tensor]]
) -> None:
    """The general path: one backward pass a sample, for (parameter, total) pairs."""
    params, totals = zip(*pairs, strict=True)
    for row in range(len(inputs)):
        logits = logits_of(model, inputs[row : row + 1])
        if not logits.requires_grad:
            continue
        for gradient in targets.logit_gradients(slice(row, row + 1)):
            grads = torch.autograd.grad(logits, params, gradient, True, allow_unused=True)
            used = [index for index, grad in enumerate(grads) if grad is not None]
            accumulate_squares_(
                [totals[i] for i in used], [grads[i].to_dense()[None] for i in used]
            )


def _mean(total: Tensor, count: int, param: Tensor) -> Tensor:
    total /= count
    return (
        total if param.is_contiguous() else torch.empty_like(param, dtype=total.dtype).copy_(total)
    )
