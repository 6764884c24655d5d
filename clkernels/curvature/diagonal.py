"""The diagonal Fisher of any module."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from clkernels import distributed
from clkernels.curvature import closed_forms
from clkernels.curvature.fisher_pass import Trial, sweep, trained_parameters
from clkernels.curvature.layers import Use
from clkernels.curvature.samples import (
    Batches,
    Targets,
    check_kind,
    logits_of,
)
from clkernels.ops.squares import accumulate_squares_


def diagonal_fisher(
    model: nn.Module,
    batches: Batches,
    *,
    kind: str = "sampled",
    generator: torch.Generator | None = None,
    group: distributed.Group = None,
) -> dict[str, Tensor]:
    """F = the mean over samples of (∇ log p(y | x))², each sample's gradient squared on its own.

    The model runs in eval mode and is left as it was: its state, its mode and its `.grad`.

    Args:
        model: maps a batch of inputs to logits [B, C].
        batches: yields (inputs, labels); read once, and moved to the model's device.
        kind: "sampled" draws y from the model; "empirical" takes the true label; "weighted" is
            the empirical one times p(y | x); "exact" sums over classes, one backward pass each.
        generator: draws the sampled labels.
        group: the process group whose ranks each pass their own batches, and all get the mean.
            A DistributedDataParallel model brings its own.

    Returns:
        For each parameter that requires a gradient, its name and a tensor of its shape and memory
        order, in fp32 (fp64 for an fp64 parameter).
    """
    check_kind(kind)
    if not (params := trained_parameters(model)):
        return {}
    collector, count = sweep(
        model, batches, kind, generator, lambda trial: DiagonalCollector(model, params, trial)
    )
    fisher = collector.means(count)
    distributed.average_(fisher.values(), count, distributed.group_of(model, group))
    return fisher


class DiagonalCollector:
    """By closed forms for the parameters that allow them, and sample by sample for the rest."""

    def __init__(self, model: nn.Module, params: Mapping[str, Tensor], trial: Trial) -> None:
        self.model = model
        self.params = params
        self.tapped = {name: param for name, param in params.items() if name in trial.uses}
        self.totals = {
            name: p.new_zeros(p.shape, dtype=torch.promote_types(p.dtype, torch.float32))
            for name, p in params.items()
        }

    def watched(self) -> Mapping[str, Tensor]:
        return self.tapped

    def begin_batch(self, covered: set[str], used: set[str]) -> None:
        self.tapped = {name: param for name, param in self.tapped.items() if name in covered}

    def receive(self, use: Use, inputs: Tensor, delta: Tensor) -> None:
        totals = {role: self.totals[n] for role, n in use.names.items() if n in self.tapped}
        if totals and delta.numel() and inputs.numel():
            closed_forms.accumulate(totals, use, inputs, delta)

    def end_batch(self, inputs: Tensor, targets: Targets) -> None:
        if rest := [(p, self.totals[n]) for n, p in self.params.items() if n not in self.tapped]:
            _one_by_one(self.model, inputs, targets, rest)

    @torch.inference_mode(False)
    def means(self, count: int) -> dict[str, Tensor]:
        return {name: _mean(self.totals.pop(name), count, p) for name, p in self.params.items()}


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
