"""One pass over the batches, which hands every sample's gradients to a collector."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from clkernels import distributed
from clkernels.curvature.batches import Batch, Batches, read_batches
from clkernels.curvature.per_sample import taps
from clkernels.curvature.per_sample.likelihoods import Targets, refuse_wrong_default
from clkernels.curvature.per_sample.model_passes import MODEL_ERRORS, Run, Runner
from clkernels.curvature.per_sample.owners import find_places
from clkernels.curvature.per_sample.taps import Use
from clkernels.curvature.samples import Estimate, measuring

_UNTAPPED = "it is used by something other than one plain call with a sample a row"
_MIXED = "a row of its layer's input serves several samples"


class Plan(NamedTuple):
    """How the parameters reach the logits of one batch. Those in neither mapping do not."""

    uses: dict[str, list[Use]]
    """For each parameter that reaches them through tapped calls alone, those calls."""
    others: dict[str, str]
    """For each other parameter, why it has no closed form."""
    counted: Tensor
    """[B]: False for a sample that is left out."""
    may_be_padded: bool
    """False for one tensor of inputs with logits [B, C]."""


class SampleGradients(Protocol):
    def __call__(self, params: Sequence[Tensor]) -> Iterator[Sequence[Tensor | None]]:
        """Yields the parameters' gradients, with one backward pass or more for each sample."""


class Collector(Protocol):
    def begin_batch(self, plan: Plan) -> Collection[Use]:
        """Returns the uses whose gradients it wants."""

    def receive(self, use: Use, inputs: Tensor, delta: Tensor) -> None: ...

    def end_batch(self, sample_gradients: SampleGradients) -> None: ...


def trained_parameters(model: nn.Module) -> dict[str, Tensor]:
    distributed.refuse_sharded(model)
    params: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if p.requires_grad}
    if lazy := [name for name, param in params.items() if nn.parameter.is_lazy(param)]:
        raise ValueError(f"{lazy[0]} is lazy and has no shape yet: run the model once first")
    return params


def sweep(
    model: nn.Module,
    params: Mapping[str, Tensor],
    batches: Batches,
    estimate: Estimate,
    generator: torch.Generator | None,
    collector: Collector,
) -> int:
    """Returns the number of samples that count. The model is left as it was."""
    device, counts = next(iter(params.values())).device, list[Tensor]()

    def add(given: Batch) -> None:
        run, real = _run(runner, given)
        if not counts:
            refuse_wrong_default(estimate.likelihood, run.batch, run.outputs)
        targets = Targets(estimate.kind, estimate.likelihood, run.outputs, generator, real)
        counts.append(targets.counted.sum())
        if uses := collector.begin_batch(_plan(run, targets, estimate)):
            for gradient in targets.logit_gradients():
                taps.backward(run.outputs.logits, gradient, uses, collector.receive)
        sample_gradients = functools.partial(_sample_gradients, runner, run.batch, targets)
        del run  # frees the graph before another one is built
        collector.end_batch(sample_gradients)

    with measuring(model, device) as precision:
        runner = Runner(model, params, estimate.forward, precision)
        for batch in read_batches(batches, device, estimate.forward):
            add(batch)
    if not counts:
        raise ValueError("batches yielded no samples")
    if not (count := int(torch.stack(counts).sum())):
        raise ValueError("every label of the batches is -100, so no sample is left")
    return count


def _run(runner: Runner, batch: Batch) -> tuple[Run, int | None]:
    """Also returns the number of real samples, if the batch had to be padded."""
    try:
        return runner.run(batch), None
    except MODEL_ERRORS:
        if batch.size != 1:
            raise
    return runner.run(batch.select([0, 0])), 1  # the model may squeeze a batch of one


def _plan(run: Run, targets: Targets, estimate: Estimate) -> Plan:
    others = dict.fromkeys(run.untapped, run.reason or _UNTAPPED)
    uses = [use for use in run.uses if not others.keys() >= set(use.names.values())]
    if unordered := [use for use in uses if use.samples is None]:
        for use in find_places(unordered, run.outputs.logits, targets.kept):
            others |= dict.fromkeys(use.names.values(), _MIXED)
    by_name: dict[str, list[Use]] = {}
    for use in uses:
        if use.places is None or use.places.numel():
            for name in set(use.names.values()) - others.keys():
                by_name.setdefault(name, []).append(use)
    plain = estimate.forward is None and isinstance(run.batch.content[0], Tensor)
    return Plan(by_name, others, targets.counted, not plain or len(targets.shape) > 2)


def _sample_gradients(
    runner: Runner, batch: Batch, targets: Targets, params: Sequence[Tensor]
) -> Iterator[Sequence[Tensor | None]]:
    whole = None
    for row in range(targets.shape[0]):
        logits = runner.logits_alone(batch, row)
        if logits is None or logits.shape[1:] != targets.shape[1:]:
            whole = runner.outputs(batch).logits if whole is None else whole
            logits = whole[row : row + 1]
        for gradient in (
            targets.logit_gradients(slice(row, row + 1)) if logits.requires_grad else ()
        ):
            yield torch.autograd.grad(logits, params, gradient, True, allow_unused=True)
