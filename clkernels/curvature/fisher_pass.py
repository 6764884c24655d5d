"""One pass over the batches, which hands every sample's gradients to a collector."""

import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from clkernels import distributed
from clkernels.curvature.layers import Taps, Use
from clkernels.curvature.samples import (
    Batches,
    Targets,
    check_kind,
    logits_of,
    measuring,
    read_batches,
)


class Trial(NamedTuple):
    uses: dict[str, Use]
    """For each parameter that one known call uses, with each sample in a row of its own."""
    batched: bool
    """False where samples interact, or the model cannot be tapped."""


class Collector(Protocol):
    def watched(self) -> Mapping[str, Tensor]:
        """The parameters to tap in the next batch."""

    def begin_batch(self, covered: set[str], used: set[str]) -> None:
        """Which of those came out fit for it in this batch, and which were used at all."""

    def receive(self, use: Use, inputs: Tensor, delta: Tensor) -> None: ...

    def end_batch(self, inputs: Tensor, targets: Targets) -> None: ...


C = TypeVar("C", bound=Collector)


def trained_parameters(model: nn.Module) -> dict[str, Tensor]:
    distributed.refuse_sharded(model)
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


def sweep(
    model: nn.Module,
    batches: Batches,
    kind: str,
    generator: torch.Generator | None,
    make_collector: Callable[[Trial], C],
) -> tuple[C, int]:
    """Returns the collector and the number of samples. The model is left as it was."""
    check_kind(kind)
    params = trained_parameters(model)
    device, count = next(iter(params.values())).device, 0
    with measuring(model, device):
        remaining = read_batches(batches, device)
        if (first := next(remaining, None)) is None:
            raise ValueError("batches yielded no samples")
        ahead = [first]
        if len(first[0]) == 1:  # the trial wants two samples. A loader may reuse its tensors.
            ahead = [(first[0].clone(), first[1] if first[1] is None else first[1].clone())]
            ahead += itertools.islice(remaining, 1)
        alike = [inputs[:2] for inputs, _ in ahead if inputs.shape[1:] == ahead[-1][0].shape[1:]]
        trial = _try(model, params, torch.cat(2 * alike)[:2])
        collector = make_collector(trial)
        for inputs, labels in itertools.chain(ahead, remaining):
            count += len(inputs)
            with Taps(collector.watched(), len(inputs), collector.receive) as taps:
                logits = _logits(model, inputs, together=trial.batched)
            targets, covered = Targets(kind, logits, labels, generator), taps.covered(logits)
            collector.begin_batch(covered, taps.used(logits))
            if covered:
                for gradient in targets.logit_gradients():
                    taps.backward(logits, gradient)
            del logits  # frees the graph before the next one is built
            collector.end_batch(inputs, targets)
    return collector, count


def _try(model: nn.Module, params: Mapping[str, Tensor], inputs: Tensor) -> Trial:
    """Finds the parameters whose layers keep each sample in its own row.

    A first dimension can equal the batch size by chance: a sequence's length, say. So two
    small sizes are tried, and in one only the first sample's logits send a gradient back.
    """
    rows = torch.tensor([0, 1])
    uses: dict[str, Use] = {}
    mixed: set[str] = set()

    def inspect(use: Use, _inputs: Tensor, delta: Tensor) -> None:
        uses.update(dict.fromkeys(use.names.values(), use))
        if delta[1:].any():
            mixed.update(use.names.values())

    try:
        with Taps(params, len(rows), inspect) as taps:
            logits = logits_of(model, inputs[rows])
        gradient = torch.zeros_like(logits)
        gradient[0] = torch.linspace(1, 2, logits.shape[1])
        taps.backward(logits, gradient)
        with Taps(params, len(rows) + 1, inspect) as larger:
            fit = larger.covered(logits_of(model, inputs[[*rows.tolist(), 0]]))
    except (RuntimeError, AssertionError):
        # Activation checkpointing cannot be tapped. A broken model fails again, sample by sample.
        return Trial({}, False)
    fit &= taps.covered(logits) - mixed
    # The same shape takes the same kernels, so only other samples can move the first one's logits.
    among_its_copies = logits_of(model, inputs[0 * rows])
    if not torch.allclose(logits[0], among_its_copies[0], rtol=1e-5, atol=1e-6):
        return Trial({}, False)
    return Trial({name: uses[name] for name in params if name in fit and name in uses}, True)


def _logits(model: nn.Module, inputs: Tensor, *, together: bool) -> Tensor:
    if together:
        return logits_of(model, inputs)
    with torch.no_grad():
        return torch.cat([logits_of(model, sample) for sample in inputs.split(1)])
