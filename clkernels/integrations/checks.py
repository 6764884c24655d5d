"""Refusing, before it trains, a run that would do nothing or fail when its task ends."""

import math
from collections.abc import Collection, Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn

from clkernels.analysis.preserve_state import unnoticed
from clkernels.curvature.batches import outputs_of, read_batches
from clkernels.curvature.per_sample.likelihoods import likelihood_of, refuse_wrong_default
from clkernels.curvature.running.names import current_names
from clkernels.curvature.samples import Estimate
from clkernels.integrations.adapters import trained_loras
from clkernels.integrations.olora import OrthogonalLora
from clkernels.objective.penalty import WeightPenalty


def check_methods(ewc: float, refresh: object, olora: float, inflora: float) -> None:
    for name, weight in (("ewc", ewc), ("olora", olora)):
        if not 0 <= weight < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, not {weight}")
    if isinstance(inflora, bool) or not 0 <= inflora <= 1:
        raise ValueError(f"inflora must be a share from 0 to 1, such as 0.95, not {inflora}")
    if olora and inflora:
        raise ValueError("inflora fixes the matrices that olora would train: choose one")
    if not isinstance(refresh, bool | Mapping):
        raise TypeError(f"refresh must be True, False or a mapping of options, not {refresh!r}")


def check_sizes(replay: int, track: int, max_batches: int | None) -> None:
    for name, samples in (("replay", replay), ("track", track)):
        if type(samples) is not int or samples < 0:
            raise ValueError(f"{name} must be a number of samples, not {samples!r}")
    if max_batches is not None and (type(max_batches) is not int or max_batches < 1):
        raise ValueError(f"max_batches must be at least 1, or None, not {max_batches!r}")


def check_reading(model: nn.Module, given: Any, estimate: Estimate) -> None:
    """Reads one batch as the Fisher and the tracker will."""
    device, forward = next(model.parameters()).device, estimate.forward
    for batch in read_batches([given], device, forward):
        with unnoticed(model), torch.no_grad():
            outputs = outputs_of(model, batch, forward)
        refuse_wrong_default(estimate.likelihood, batch, outputs)
        likelihood_of(estimate.likelihood, outputs.logits, outputs.labels)


def refuse_idle_adapters(
    model: nn.Module, olora: OrthogonalLora | None, stepped: Set[Tensor]
) -> None:
    """For a task after the first."""
    adapters = [lora.up for lora in trained_loras(model)]
    if adapters and stepped.isdisjoint(adapters):
        raise ValueError(
            "the optimizer lacks this task's adapter: let the loop make a new optimizer for "
            "each task"
        )
    if olora is not None and stepped.isdisjoint(olora.new):
        raise ValueError(
            "O-LoRA's penalty covers no trained parameter: this task must train the A of an "
            "adapter in a layer that had one before"
        )


def refuse_idle_ewc(
    model: nn.Module, penalty: WeightPenalty | None, among: Collection[Tensor]
) -> None:
    """For a task after the first."""
    if penalty is None:
        return
    params = dict(model.named_parameters())
    measured = current_names(model, penalty.coverage()).values()
    if not any(params[name].requires_grad and params[name] in among for name in measured):
        raise ValueError(
            "EWC's penalty covers no trained parameter, since none of them has a Fisher from "
            "an earlier task. Keep training one adapter, or protect a new one with olora=, "
            "inflora= or replay= in place of ewc="
        )
