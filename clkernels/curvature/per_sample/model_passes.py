"""Running a model for its per-sample gradients, and finding out which shortcuts it allows."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from clkernels.curvature.batches import Batch, Forward, Outputs, outputs_of
from clkernels.curvature.per_sample import taps
from clkernels.curvature.per_sample.layers import Tapping
from clkernels.curvature.per_sample.taps import Use
from clkernels.curvature.samples import Precision
from clkernels.ops.accelerating import Accelerating

MODEL_ERRORS = (RuntimeError, AssertionError, ValueError, IndexError, TypeError, AttributeError)
"""What a model raises on a batch that it was not written for."""


class Run(NamedTuple):
    """One forward pass."""

    batch: Batch
    outputs: Outputs
    uses: list[Use]
    """The tapped calls that reach the logits."""
    untapped: set[str]
    """The parameters that reach them in some other way."""
    reason: str | None = None
    """Why nothing was tapped, if so."""


class Runner:
    """The first batch of two samples or more is preceded by a trial on a few of them.

    The trial shows which layers have the samples in their first dimension. One size alone cannot,
    since a sequence's length may equal it by chance.
    """

    def __init__(
        self,
        model: nn.Module,
        params: Mapping[str, Tensor],
        forward: Forward | None,
        precision: Precision,
    ) -> None:
        self.model, self.params, self.forward, self.precision = model, params, forward, precision
        self.tried = False
        self.in_order: set[str] = set()
        self.shared_lookups: set[str] = set()
        self.can_tap = True
        self.can_split = True
        """Whether the model takes some of a batch's samples."""
        self.interact = False
        """Whether one sample's logits depend on the others. Each sample then runs alone."""
        self._needs_two = False

    def outputs(self, batch: Batch) -> Outputs:
        return self.precision.run(lambda: outputs_of(self.model, batch, self.forward))

    def logits_alone(self, batch: Batch, row: int) -> Tensor | None:
        """One sample's, or None if the batch cannot be split."""
        if not self.can_split:
            return None
        if not self._needs_two:
            try:
                return self.outputs(batch.select([row])).logits
            except MODEL_ERRORS:  # the model may squeeze a batch of one
                self._needs_two = True
        return self.outputs(batch.select([row, row])).logits[:1]

    def run(self, batch: Batch) -> Run:
        trial = None
        if batch.size is None:
            self.can_split = False
        elif batch.size > 1 and not self.tried:
            self.tried = True
            trial = self._try(batch.select([0, 1, 0] if batch.size == 2 else [0, 1]))
        if not self.can_split and self.forward is not None:
            with torch.no_grad():
                batch = batch._replace(size=len(self.outputs(batch._replace(size=None)).logits))
        if not self.interact:
            run = self._run(batch)
            self.in_order -= {n for u in run.uses if u.samples is None for n in u.names.values()}
            self.interact = trial is not None and self._interacts(batch, trial, run.outputs.logits)
            if not self.interact:
                return run
        with torch.no_grad():
            rows = [self.logits_alone(batch, row) for row in range(batch.size or 0)]
            logits = torch.cat([row for row in rows if row is not None])
            outputs = self.outputs(batch)._replace(logits=logits)
        return Run(batch, outputs, [], set(self.params), "the model's samples interact")

    def _run(self, batch: Batch) -> Run:
        if not self.can_tap:
            outputs, reason = self.outputs(batch), "the model fails when its calls are watched"
            return self._traced(batch, outputs)._replace(reason=reason)
        return self._traced(batch, self._tapped(batch, self.in_order)[0])

    def _tapped(self, batch: Batch, in_order: set[str]) -> tuple[Outputs, Tapping]:
        def forward_pass() -> tuple[Outputs, Tapping]:
            assert batch.size is not None
            mode = Tapping(self.params, batch.size, in_order, self.shared_lookups)
            with Accelerating(), mode:  # The taps see torch's functions, which then run as ours.
                return outputs_of(self.model, batch, self.forward), mode

        return self.precision.run(forward_pass)

    def _traced(self, batch: Batch, outputs: Outputs) -> Run:
        sources = list(taps.sources_of(outputs.logits))
        leaves = {id(source) for source in sources if isinstance(source, Tensor)}
        untapped = {name for name, param in self.params.items() if id(param) in leaves}
        return Run(batch, outputs, [use for use in sources if isinstance(use, Use)], untapped)

    def _try(self, few: Batch) -> Tensor | None:
        """Sends a gradient back from the first sample alone. Returns the logits, if it got any."""
        mixed: set[str] = set()

        def inspect(use: Use, _inputs: Tensor, delta: Tensor) -> None:
            if delta[1:].any():
                mixed.update(use.names.values())

        try:
            outputs, mode = self._tapped(few, set(self.params))
            uses = self._traced(few, outputs).uses
            gradient = taps.generic_gradient(outputs.logits)
            gradient[1:] = 0
            taps.backward(outputs.logits, gradient, [use for use in uses if use.samples], inspect)
        except MODEL_ERRORS:
            # If the model is at fault, it will fail again on the whole batch.
            try:
                outputs, self.can_tap = self.outputs(few), False
            except MODEL_ERRORS:
                self.can_split = False
                return None
            return outputs.logits.detach()
        mixed |= {name for use in uses if use.samples is None for name in use.names.values()}
        self.in_order = {name for use in uses for name in use.names.values()} - mixed
        self.shared_lookups = mode.lookups[False] - mode.lookups[True]
        return outputs.logits.detach()

    def _interacts(self, batch: Batch, trial: Tensor, logits: Tensor) -> bool:
        def same(first: Tensor, second: Tensor) -> bool:
            if first.shape != second.shape:
                return False
            first, second = (part.detach().nan_to_num(0, 0, 0) for part in (first, second))
            return bool((first - second).abs().max() <= 1e-5 * first.abs().max())

        if same(trial[:2], logits[:2]):
            return False
        # Rounding may differ between batch sizes. The same size takes the same kernels, so then
        # only other samples can move the first one's logits.
        copies = self._run(batch.select([0] * len(trial))).outputs.logits
        return copies.shape == trial.shape and not same(trial[0], copies[0])
