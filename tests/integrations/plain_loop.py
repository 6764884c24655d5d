"""The hand-written loop that each integration must agree with."""

import torch

import clkernels as ck
from tests.helpers import flat, relative_error

REFRESH = {"lr": 0.2, "interval": 1, "fisher_kind": "empirical"}
EWC = 0.5
CLIP = 0.05


def everything(model, **options):
    methods = {"ewc": EWC, "refresh": REFRESH, "replay": 100, "fisher_kind": "empirical"}
    return ck.integrations.Continual(model, **methods | options)


def plain_loop(model, tasks, loss_of, *, clip=CLIP, watch=None, **reading):
    """Refresh, EWC and clipping, on whole batches.

    Args:
        tasks: for each, its steps as (batch, replayed batch or None), then all of its batches.
    """
    inner, generator = torch.optim.SGD(model.parameters(), 0.1), torch.Generator().manual_seed(0)
    optimizer = ck.optim.Refresh(inner, model, generator=generator, **REFRESH, **reading)
    penalty = ck.objective.WeightPenalty(model, fisher_kind="empirical", **reading)
    if watch is not None:
        watch.watch(optimizer)
    for steps, whole in tasks:
        for batch, replayed in steps:

            def closure(batch=batch, replayed=replayed):
                optimizer.zero_grad()
                loss = loss_of(model, batch) + penalty(EWC)
                (loss + (loss_of(model, replayed) if replayed else 0)).backward()

            closure()
            optimizer.refresh_gradients(closure)
            if clip:
                assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
            optimizer.step()
        optimizer.update_curvature(whole)
        penalty.update(whole)
        if watch is not None:
            watch.end_task(whole, whole)
    return flat(model.parameters())


def change_error(model, wanted, start):
    """The error of the weights, relative to how far they should have moved."""
    return relative_error(flat(model.parameters()) - start, wanted - start)
