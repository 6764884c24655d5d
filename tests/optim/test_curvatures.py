"""Refresh and natural-gradient descent on each kind of curvature."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F

import clkernels as ck
from tests.curvature.dense import BATCH, as_vector, dense_fisher, small_network
from tests.helpers import relative_error


@pytest.fixture
def model():
    return small_network()


def closure_of(model, visited=None):
    def closure():
        model.zero_grad()
        (loss := F.cross_entropy(model(BATCH[0]), BATCH[1])).backward()
        if visited is not None:
            visited.append((as_vector(model), as_vector(model, lambda param: param.grad)))
        return loss

    return closure


def make(kind, model, curvature, **options):
    options |= {"fisher_kind": "exact", "generator": torch.Generator().manual_seed(0)}
    if kind == "natural":
        return ck.optim.NaturalGradient(model.parameters(), model, curvature=curvature, **options)
    return ck.optim.Refresh(torch.optim.SGD(model.parameters(), 0.1), model, curvature, **options)


@pytest.mark.parametrize("curvature", ["diagonal", "kfac"])
def test_a_natural_step_is_the_formula(model, curvature):
    optimizer = make("natural", model, curvature, lr=2.0, alpha=30.0, beta=0.5, weight_decay=0.1)
    fisher, visited = torch.zeros(47, 47), []
    for _ in range(2):
        optimizer.step(closure_of(model, visited))
        before, gradient = visited.pop()
        step = torch.linalg.solve(
            30 * fisher.double() + 0.5 * torch.eye(47), gradient + 0.1 * before
        )
        assert relative_error(before - as_vector(model), 2 * step) < 1e-5
        optimizer.update_curvature([BATCH])
        fisher = dense_fisher(model, curvature)


def test_a_kfac_ascent_is_the_formula_with_the_fisher_over_its_mean(model):
    optimizer, visited = make("refresh", model, "kfac", lr=3.0, temperature=0), []
    optimizer.update_curvature([BATCH])
    fisher = dense_fisher(model, "kfac")
    optimizer.step(closure_of(model, visited))
    (before, gradient), (unlearned, there) = visited
    step = torch.linalg.solve(fisher / fisher.diagonal().mean() + torch.eye(47), gradient)
    assert relative_error(unlearned - before, 3 * step) < 1e-5
    assert relative_error(before - as_vector(model), 0.1 * there) < 1e-5
    assert optimizer.coverage()["3.bias"] == "kfac"
    assert optimizer.coverage()["1.bias"].startswith("diagonal: ")


def test_the_official_step_is_the_diagonal_one_where_the_damping_rules(model):
    options, steps = {"preset": "official", "lr": 1e6, "damping": 1e6}, {}
    for curvature in ("diagonal", "kfac"):
        for temperature in (0, 1):
            twin, visited = copy.deepcopy(model), []
            optimizer = make("refresh", twin, curvature, temperature=temperature, **options)
            optimizer.update_curvature([BATCH])
            optimizer.step(closure_of(twin, visited))
            steps[curvature, temperature] = visited[1][0] - visited[0][0]
    assert relative_error(steps["kfac", 0], steps["diagonal", 0]) < 1e-4
    assert float((steps["kfac", 1] - steps["kfac", 0]).std()) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("curvature", ["diagonal", "kfac", "ekfac"])
@pytest.mark.parametrize("kind", ["refresh", "natural"])
def test_state_growth_and_freezing(model, kind, curvature):
    options = {"restore": False, "interval": 1} if kind == "refresh" else {}
    optimizer = make(kind, model, curvature, **options)
    optimizer.update_curvature([BATCH])
    optimizer.step(closure_of(model))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    ck.nn.grow_linear(model[3], 5, optimizer)
    bias = model[3].bias.requires_grad_(False).clone()
    twin = copy.deepcopy(model)
    resumed = make(kind, twin, curvature, **options)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for own, each in ((model, optimizer), (twin, resumed)):
        each.step(closure_of(own))
        assert torch.equal(own[3].bias, bias)
        own.requires_grad_()
        each.update_curvature([BATCH])
        each.step(closure_of(own))
    assert torch.equal(as_vector(model), as_vector(twin))
    assert model[3].weight[3:].all()


def test_misuse_is_named(model):
    with pytest.raises(ValueError, match="other kind"):
        make("refresh", model, "kfac").load_state_dict(
            make("refresh", model, "diagonal").state_dict()
        )
    with pytest.raises(ValueError, match="choose diagonal, kfac, ekfac"):
        make("natural", model, "full")
    with pytest.raises(ValueError, match="alpha must be positive"):
        make("natural", model, "kfac", alpha=0)
    model[0].weight.data[0, 0] = torch.inf
    with pytest.raises(FloatingPointError, match=r"the Fisher of \S+ is not finite"):
        make("refresh", model, "kfac").update_curvature([BATCH])


def test_biases_in_a_group_of_their_own_and_a_replaced_head_keep_their_factors(model):
    def groups(own, **options):
        params = list(own.parameters())
        return [{"params": params[:-1]}, {"params": params[-1:], **options}]

    whole, twin = make("natural", model, "kfac", alpha=100.0), copy.deepcopy(model)
    split = ck.optim.NaturalGradient(
        groups(twin), twin, curvature="kfac", alpha=100.0, fisher_kind="exact"
    )
    whole.update_curvature([BATCH]), split.update_curvature([BATCH])
    twin[3] = copy.deepcopy(twin[3])
    for group, new in zip(split.param_groups, groups(twin), strict=True):
        group.update(new)
    whole.step(closure_of(model)), split.step(closure_of(twin))
    assert torch.equal(as_vector(model), as_vector(twin))
    split.param_groups[1]["lr"] = 1.0
    with pytest.raises(ValueError, match=r"3\.weight and 3\.bias share a factor"):
        split.step()
