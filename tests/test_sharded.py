"""`Refresh` and `WeightPenalty` under FSDP2 on two gloo ranks, against the unsharded model."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn

import clkernels as ck
from clkernels import sharding
from tests.helpers import flat, relative_error
from tests.ranks import on_two_ranks

EXACT = {"fisher_kind": "exact", "fisher_decay": 0.5}
QUIET = {"temperature": 0.0, "interval": 1, "lr": 0.05, **EXACT}
PRESETS = "paper", "official"


def network(mesh=None):
    """It has rows that do not divide by two, a tensor of one row, and tied weights."""
    torch.manual_seed(0)
    layers = [nn.Linear(6, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)]
    model = nn.Sequential(*layers, nn.PReLU(), nn.Linear(64, 3)).double()
    model[4].weight = model[2].weight
    if mesh is not None:
        from torch.distributed.fsdp import fully_shard

        for unit in (model[0], [model[2], model[4]], model):
            fully_shard(unit, mesh=mesh)
    return model


def data(task, rows=slice(None)):
    generator = torch.Generator().manual_seed(task)
    return torch.randn(12, 6, generator=generator).double()[rows], (torch.arange(12) % 3)[rows]


def whole(tensors):
    return flat(t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors).detach()


def step(model, optimizer, batch, penalty=lambda: 0):
    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1]) + penalty()
        loss.backward()
        return loss

    optimizer.step(closure)


def figures(mesh, rank=None):
    """The same calls on either kind of model. The ranks' shares of a Fisher differ in size."""
    half = slice(None) if rank is None else slice(rank, None, 2)
    share = [slice(0, 2), slice(2, 4), slice(4, 12)]
    share = share if rank is None else [share[:2], share[2:]][rank]
    model, found = network(mesh), {}
    penalty, sgd = (
        ck.objective.WeightPenalty(model, **EXACT),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    for task in range(2):
        with torch.no_grad():
            model(data(task)[0])  # which leaves the outermost unit's parameters whole
        penalty.update([data(task, rows) for rows in share])
        for _ in range(2):
            step(model, sgd, data(task + 1, half), lambda: penalty(3.0))
    found["fisher"] = whole(penalty.state_dict()["curvature"]["fisher"].values())
    found["weights under the penalty"] = whole(model.parameters())
    model.zero_grad()
    found["penalty"], found["added"] = penalty(3.0).detach(), penalty.add_to_grads_(3.0)
    found["gradient"] = whole(param.grad for param in model.parameters())
    for preset in PRESETS:
        model = network(mesh)
        start, sgd = whole(model.parameters()), torch.optim.SGD(model.parameters(), 0.1, 0.9)
        optimizer = ck.optim.Refresh(sgd, model, preset=preset, ascent_steps=2, **QUIET)
        for task in range(2):
            step(model, optimizer, data(task, half))
            optimizer.update_curvature([data(task, rows) for rows in share])
        found[f"move under {preset}"] = whole(model.parameters()) - start
    return found


def noise(mesh, preset):
    """This rank's ξ in two steps, for its shard of a square weight."""
    model = network(mesh)
    options = {"lr": 0.5, "damping": 1.0, "interval": 1, "restore": False, "relative_fisher": False}
    sgd = torch.optim.SGD(model.parameters(), 0.0)
    optimizer = ck.optim.Refresh(sgd, model, preset=preset, temperature=1e12, **options, **EXACT)
    optimizer.update_curvature([data(0)])
    fisher = ck.curvature.diagonal_fisher(network(), [data(0)], kind="exact")["2.weight"]
    damped = sharding.shard_of(fisher, model[2].weight).to_local() + 1
    # At this temperature, the gradient's part of the move is negligible.
    scale, draws = 1e6 * (damped.rsqrt() if preset == "paper" else 0.5 / damped), []
    for _ in range(2):
        model.load_state_dict(network(mesh).state_dict())
        before = model[2].weight.detach().to_local().clone()
        step(model, optimizer, data(0))
        draws.append(((model[2].weight.detach().to_local() - before) / scale).flatten())
    return torch.stack(draws)


def learner(mesh):
    model = network(mesh)
    optimizer = ck.optim.Refresh(torch.optim.Adam(model.parameters(), 0.01), model, interval=1)
    return model, optimizer, ck.objective.WeightPenalty(model, **EXACT)


def state_of(model, optimizer, penalty):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    weights, optimizers = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": optimizers, "penalty": penalty}


def stored_bytes(optimizer, penalty):
    leaves = torch.utils._pytree.tree_leaves([optimizer.state_dict(), penalty.state_dict()])
    tensors = sharding.local(leaf for leaf in leaves if torch.is_tensor(leaf))
    storages = (tensor.untyped_storage() for tensor in tensors)  # Some are listed twice.
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def resumed(mesh, rank, folder):
    from torch.distributed.checkpoint.state_dict import set_state_dict

    def go_on(model, optimizer, penalty):
        for _ in range(2):
            step(model, optimizer, data(1, slice(rank, None, 2)), penalty)
        return whole(model.parameters())

    first = model, optimizer, penalty = learner(mesh)
    step(model, optimizer, data(0))
    optimizer.update_curvature([data(rank)]), penalty.update([data(rank)])
    step(model, optimizer, data(1))
    found = {"bytes": stored_bytes(optimizer, penalty), "value": penalty().detach()}
    dcp.save(state_of(*first), checkpoint_id=folder / "checkpoint")
    second = learner(mesh)
    dcp.load(state := state_of(*second), checkpoint_id=folder / "checkpoint")
    set_state_dict(
        *second[:2], model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return found | {"unbroken": go_on(*first), "resumed": go_on(*second)}


def loaded_whole(mesh):
    """The penalty after a state of the unsharded model is loaded into each kind of model."""
    (source := ck.objective.WeightPenalty(network(), **EXACT)).update([data(0)])
    values = []
    for model in (network(), network(mesh)):
        (penalty := ck.objective.WeightPenalty(model)).load_state_dict(source.state_dict())
        step(model, torch.optim.SGD(model.parameters(), 0.1), data(1))
        values.append(penalty().detach())
    return values


def check_refusals(mesh):
    from torch.distributed.checkpoint import state_dict
    from torch.distributed.fsdp import fully_shard

    model, optimizer, _ = learner(mesh)
    with pytest.raises(ValueError, match="Only Refresh and WeightPenalty with the diagonal"):
        ck.objective.WeightPenalty(model, "kfac")
    with pytest.raises(ValueError, match="Only Refresh and WeightPenalty"):
        ck.optim.NaturalGradient(model.parameters(), model)
    with pytest.raises(ValueError, match="takes no GradScaler"):
        optimizer.refresh_gradients(lambda: None, scaler=torch.amp.GradScaler("cpu"))
    flattening = {"options": state_dict.StateDictOptions(flatten_optimizer_state_dict=True)}
    state = state_dict.get_optimizer_state_dict(model, optimizer, **flattening)
    with pytest.raises(ValueError, match="without flatten_optimizer_state_dict"):
        state_dict.set_optimizer_state_dict(model, optimizer, state, **flattening)
    fully_shard((partly := network())[0], mesh=mesh)
    with pytest.raises(ValueError, match=r"1\.weight is not sharded by fully_shard alone"):
        ck.objective.WeightPenalty(partly)


def on_each_rank(folder):
    rank, mesh = dist.get_rank(), dist.init_device_mesh("cpu", (2,))
    replicas = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    check_refusals(mesh)
    return {
        "shards": figures(mesh, rank),
        "replicas": figures(replicas, rank),
        "noise": {preset: noise(mesh, preset) for preset in PRESETS},
        "replicas' noise": noise(replicas, "paper"),
        "loaded whole": loaded_whole(mesh),
    } | resumed(mesh, rank, folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def ranks(folder):
    return on_two_ranks("tests.test_sharded", "on_each_rank", folder)


@pytest.mark.parametrize("mesh", ["shards", "replicas"])
def test_the_fisher_the_penalty_and_the_steps_are_those_of_the_unsharded_model(ranks, mesh):
    for name, expected in figures(None).items():
        for found in ranks:
            assert relative_error(found[mesh][name], expected) < 1e-12, name


@pytest.mark.parametrize("preset", PRESETS)
def test_each_shard_and_each_step_has_its_own_standard_noise(ranks, preset):
    draws = torch.cat([found["noise"][preset] for found in ranks])
    # Each row has 2,048 values, so these are four standard errors.
    assert (draws.std(1) - 1).abs().max() < 4 / 4096**0.5
    assert (draws.corrcoef() - torch.eye(4)).abs().max() < 4 / 2048**0.5


def test_replicas_of_a_shard_get_the_same_noise(ranks):
    assert torch.equal(*(found["replicas' noise"] for found in ranks))


def test_each_rank_holds_about_half_of_the_state(ranks):
    model, optimizer, penalty = learner(None)
    step(model, optimizer, data(0))
    optimizer.update_curvature([data(0)]), penalty.update([data(0)])
    shares = [found["bytes"] / stored_bytes(optimizer, penalty) for found in ranks]
    assert shares == pytest.approx([0.5, 0.5], abs=0.01)


def test_a_sharded_checkpoint_resumes_to_the_same_bits(ranks):
    for found in ranks:
        assert torch.equal(found["resumed"], found["unbroken"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_states_pass_between_sharded_and_whole_models(ranks, folder):
    assert relative_error(*ranks[0]["loaded whole"]) < 1e-12
    model, _, penalty = learner(None)
    penalty.update([data(5)])  # which makes the tensors to load into
    state = {"model": model.state_dict(), "penalty": penalty}
    dcp.load(state, checkpoint_id=folder / "checkpoint")
    assert relative_error(penalty().detach(), ranks[0]["value"]) < 1e-12
