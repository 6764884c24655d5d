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
    count = 0
    # None while no batch has been large enough to try them, and where samples interact.
    batched: dict[str, Tensor] | None = None
    tried = False
    with measuring(model, device):
        totals = {
            name: p.new_zeros(p.shape, dtype=torch.promote_types(p.dtype, torch.float32))
            for name, p in params.items()
        }
        for inputs, labels in read_batches(batches, device):
            count += len(inputs)
            if not tried and len(inputs) > 1:
                batched, tried = _with_closed_forms(model, params, inputs), True
            collector = _Collector(totals)
            with Taps(batched or {}, len(inputs), collector.receive) as taps:
                logits = _logits(model, inputs, together=batched is not None)
            targets = Targets(kind, logits, labels, generator)
            collector.covered = taps.covered(logits)
            if collector.covered:
                for gradient in targets.logit_gradients():
                    taps.backward(logits, gradient)
            del logits  # frees the graph before the next one is built
            if batched is not None:
                batched = {name: batched[name] for name in collector.covered}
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
    rows = torch.tensor([0, 1, 1] if len(inputs) == 2 else [0, 1])
    mixed: set[str] = set()

    def inspect(use: Use, _inputs: Tensor, delta: Tensor) -> None:
        if delta[1:].any():
            mixed.update(use.names.values())

    try:
        with Taps(params, len(rows), inspect) as taps:
            logits = logits_of(model, inputs[rows])
        gradient = torch.zeros_like(logits)
        gradient[0] = torch.linspace(1, 2, logits.shape[1])
        taps.backward(logits, gradient)
    except RuntimeError:
        # Activation checkpointing cannot be tapped. A broken model fails again, sample by sample.
        return None
    covered = taps.covered(logits)
    # The same shape takes the same kernels, so only other samples can move the first one's logits.
    among_its_copies = logits_of(model, inputs[0 * rows])
    if not torch.allclose(logits[0], among_its_copies[0], rtol=1e-5, atol=1e-6):
        return None
    return {name: params[name] for name in covered - mixed}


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
