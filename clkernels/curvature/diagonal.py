"""The diagonal Fisher of any module."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from clkernels import distributed
from clkernels.curvature.batches import Batches, Forward
from clkernels.curvature.per_sample import closed_forms
from clkernels.curvature.per_sample.closed_forms import Share
from clkernels.curvature.per_sample.fisher_pass import (
    Plan,
    SampleGradients,
    sweep,
    trained_parameters,
)
from clkernels.curvature.per_sample.taps import Use
from clkernels.curvature.samples import Estimate, check_kind
from clkernels.ops.squares import accumulate_squares_


def diagonal_fisher(
    model: nn.Module,
    batches: Batches,
    *,
    kind: str = "sampled",
    likelihood: str = "categorical",
    forward: Forward | None = None,
    generator: torch.Generator | None = None,
    group: distributed.Group = None,
) -> dict[str, Tensor]:
    """F = the mean over samples of (∇ log p(y | x))², each sample's gradient squared on its own.

    A sequence is one sample, whose log-likelihood is the sum over its tokens. The label -100 is
    left out. The model runs in eval mode and is left as it was: its state, its mode and `.grad`.

    It runs without autocast, unless the model works only under the caller's. On a GPU it follows
    torch's TF32 settings. On sequences, "exact" takes a pass for each class at each position, and
    "weighted" is refused once the probabilities of whole sequences are too small for fp32.

    The closed forms also cover shared weights, layers that are called twice or see only some
    samples, parameters that are broadcast over the batch, and non-reentrant checkpointing.
    Recurrent layers, computed weights and models whose samples interact take a backward pass for
    each sample, which is as exact and much slower.

    Args:
        model: returns logits [B, C] or [B, T, C], an object with `.logits`, or a tuple that starts
            with them.
        batches: yields (inputs, labels), where the inputs are a tensor, a tuple or a mapping; or
            mappings with the key "labels". They are read once, and moved to the model's device.
        kind: "sampled" draws y from the model; "empirical" takes the true label; "weighted" is
            the empirical one times p(y | x); "exact" sums over classes, one backward pass each.
        likelihood: "categorical", "next-token" (labels are shifted by one), "bernoulli" (one
            logit, or multi-label) or "gaussian" (unit variance).
        forward: for other batches or outputs, a function of (model, batch) that returns
            (logits, labels).
        generator: draws the sampled labels.
        group: the process group whose ranks each pass their own batches, and all get the mean.
            A DistributedDataParallel model brings its own.

    Returns:
        For each parameter that requires a gradient, its name and a tensor of its shape and memory
        order, in fp32 (fp64 for an fp64 parameter).
    """
    check_kind(kind)
    estimate = Estimate(kind, likelihood, forward)
    return measure_diagonal(model, batches, estimate, generator, group)[0]


def measure_diagonal(
    model: nn.Module,
    batches: Batches,
    estimate: Estimate,
    generator: torch.Generator | None,
    group: distributed.Group,
) -> tuple[dict[str, Tensor], int]:
    """`diagonal_fisher`, and the number of this rank's samples."""
    if not (params := trained_parameters(model)):
        return {}, 0
    collector = DiagonalCollector(params)
    count = sweep(model, params, batches, estimate, generator, collector)
    fisher = collector.means(params, count)
    distributed.average_(fisher.values(), count, distributed.group_of(model, group))
    return fisher, count


class DiagonalCollector:
    """Uses closed forms for the parameters that have them, and else goes sample by sample."""

    def __init__(self, params: Mapping[str, Tensor]) -> None:
        self.params = params
        self.totals: dict[str, Tensor] = {}
        self.expected: dict[str, int] = {}
        """For each parameter with a closed form in this batch, the number of its shares."""
        self.waiting: dict[str, list[Share]] = {}
        self.others: list[str] = []

    def begin_batch(self, plan: Plan) -> Collection[Use]:
        self.expected = {
            name: sum(list(use.names.values()).count(name) for use in uses)
            for name, uses in plan.uses.items()
        }
        self.others = [name for name in self.params if name in plan.others]
        return {use for uses in plan.uses.values() for use in uses}

    def receive(self, use: Use, inputs: Tensor, delta: Tensor) -> None:
        for role, name in use.names.items():
            if name in self.expected:
                self.waiting.setdefault(name, []).append(Share(use, role, inputs, delta))
                if len(self.waiting[name]) == self.expected[name]:
                    shares = self.waiting.pop(name)
                    if shares := [share for share in shares if share.delta.numel()]:
                        closed_forms.accumulate(self.total(name), shares)

    def end_batch(self, sample_gradients: SampleGradients) -> None:
        if self.others:
            params = [self.params[name] for name in self.others]
            _one_by_one(sample_gradients, params, list(map(self.total, self.others)))

    def total(self, name: str) -> Tensor:
        if name not in self.totals:
            param = self.params[name]
            dtype = torch.promote_types(param.dtype, torch.float32)
            self.totals[name] = param.new_zeros(param.shape, dtype=dtype)
        return self.totals[name]

    @torch.inference_mode(False)
    def means(self, names: Collection[str], count: int) -> dict[str, Tensor]:
        """Ends the sums. Each mean has its parameter's memory order."""
        means = {}
        for name in names:
            mean, param = self.total(name).div_(count), self.params[name]
            if not param.is_contiguous():
                mean = torch.empty_like(param, dtype=mean.dtype).copy_(mean)
            means[name] = self.totals[name] = mean
        return means


def _one_by_one(
    sample_gradients: SampleGradients, params: list[Tensor], totals: list[Tensor]
) -> None:
    """The general path, with one backward pass for each sample."""
    for grads in sample_gradients(params):
        used = [
            (total, grad) for total, grad in zip(totals, grads, strict=True) if grad is not None
        ]
        accumulate_squares_([total for total, _ in used], [g.to_dense()[None] for _, g in used])
