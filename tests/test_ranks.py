import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import clkernels as ck
from tests.helpers import flat, relative_error
from tests.ranks import on_two_ranks


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 3))
    return model, torch.randn(30, 5), torch.arange(30) % 3


def statistics(model, inputs, labels, group):
    batches = list(zip(inputs.split(4), labels.split(4), strict=True))
    factors = ck.curvature.kfac_factors(model, batches, kind="empirical")
    penalty = ck.objective.WeightPenalty(model, "ekfac")
    penalty.update(batches)
    etf = ck.nn.ProgressiveETF(5)
    etf.fit(inputs, labels, group=group)
    basis = ck.extend_basis(None, inputs, energy=0.7, group=group)
    return {
        "fisher": flat(ck.curvature.diagonal_fisher(model, batches, kind="exact").values()),
        "factors": flat(
            [*(own for pair in factors.values() for own in pair), *factors.diagonal.values()]
        ),
        "ekfac": torch.tensor(penalty.state_dict()["curvature"]["mean"]),
        "vertices": etf.vertices,
        "basis": basis.T @ basis,
    }


def on_each_rank(_folder):
    (model, inputs, labels), rank, group = problem(), dist.get_rank(), dist.group.WORLD
    inputs, labels = (own.split([7, 23])[rank] for own in (inputs, labels))
    found = statistics(DistributedDataParallel(model), inputs, labels, group)
    for curvature in ("diagonal", "kfac"):
        wrapped = DistributedDataParallel(problem()[0])
        torch.manual_seed(rank)
        inner = torch.optim.SGD(wrapped.parameters(), 0.1)
        optimizer = ck.optim.Refresh(inner, wrapped, curvature, restore=False, interval=1)
        tracker = ck.analysis.ForgettingTracker(wrapped)
        tracker.watch(optimizer)
        optimizer.update_curvature([(inputs, labels)])
        tracker.end_task([(inputs, labels)], [(inputs, labels)])

        def closure(optimizer=optimizer, wrapped=wrapped):
            optimizer.zero_grad()
            F.cross_entropy(wrapped(inputs), labels).backward()

        for _ in range(3):
            optimizer.step(closure)
        found[f"noisy {curvature}"] = flat(wrapped.parameters())
    etf, pool, ova = ck.nn.ProgressiveETF(5), ck.nn.PromptPool(5, 2, components=2), ck.nn.OVAHead(5)
    DistributedDataParallel(pool)
    etf.grow(3, group=group), ova.grow(3), ova.remember(inputs, labels, 12, group=group)
    pool.protect(inputs, energy=0.5, group=group), pool.next_task(group=group)
    found["modules"] = flat([*(t for own in (etf, pool, ova) for t in own.state_dict().values())])
    from torch.distributed.fsdp import fully_shard

    sharded = fully_shard(problem()[0], mesh=dist.init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match=r"sharded \(FSDP"):
        ck.optim.Refresh(torch.optim.SGD(sharded.parameters()), sharded, "kfac")
    with pytest.raises(ValueError, match=r"sharded \(FSDP"):
        ck.curvature.diagonal_fisher(sharded, [(inputs, labels)])
    return found


def test_two_ranks_share_their_statistics_bases_and_noise(tmp_path):
    first, second = on_two_ranks("tests.test_ranks", "on_each_rank", tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name, expected in statistics(*problem(), None).items():
        assert relative_error(first[name], expected) < 1e-5, name
    assert relative_error(first["noisy diagonal"], flat(problem()[0].parameters())) > 0.05
