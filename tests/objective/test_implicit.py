import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from clkernels.objective import WeightPenalty
from clkernels.objective.implicit import ImplicitPenalty
from tests.helpers import flat, relative_error

RATE = 0.1
KINDS = [{}, {"curvature": "kfac"}, {"curvature": "ekfac"}, {"curvature": "kfac", "rank": 2}]


def moved_model(**options):
    """A model away from its anchors, its penalty, and the loss of a batch."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 3, 2), nn.Flatten(), nn.LayerNorm(12), nn.Linear(12, 4, bias=False)
    ).to(memory_format=torch.channels_last)
    inputs, labels = torch.randn(6, 2, 3, 3), torch.arange(6) % 4
    penalty = WeightPenalty(model, **options)
    penalty.update([(inputs, labels)])
    for param in model.parameters():
        param.detach().add_(0.1 * torch.randn_like(param))
    return model, penalty, lambda: F.cross_entropy(model(inputs), labels.flip(0))


def step(model, implicit, loss, scale=1.0):
    model.zero_grad()
    (scale * loss()).backward()
    value = implicit.add_to_grads_(scale) / scale
    for param in model.parameters():
        param.detach().sub_(param.grad, alpha=RATE / scale)
    return value


def at_rate(model, penalty, weight):
    return ImplicitPenalty(penalty, weight, dict.fromkeys(model.parameters(), RATE))


@pytest.mark.parametrize("options", KINDS, ids=str)
@pytest.mark.parametrize("scale", [1.0, 1024.0])
def test_a_step_follows_the_penaltys_gradient_at_the_weights_that_it_reaches(options, scale):
    model, penalty, loss = moved_model(**options)
    params, weight = list(model.parameters()), 3000.0
    before, value = flat(params), penalty(weight)
    plain = flat(torch.autograd.grad(loss(), params))
    assert relative_error(step(model, at_rate(model, penalty, weight), loss, scale), value) < 1e-5
    pull = flat(torch.autograd.grad(penalty(weight), params))
    assert relative_error(before - flat(params), RATE * (plain + pull)) < 2e-3


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_a_step_that_would_not_overshoot_is_the_plain_one(options):
    model, penalty, loss = moved_model(**options)
    loss().backward()
    penalty.add_to_grads_(0.01)
    expected = flat(param.grad for param in model.parameters())
    step(model, at_rate(model, penalty, 0.01), loss)
    assert torch.equal(flat(param.grad for param in model.parameters()), expected)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.sampled_from([*KINDS, {"curvature": "kfac", "bf16_products": True}]), st.floats(2, 30))
def test_steps_near_the_anchors_at_any_strength(options, exponent):
    model, penalty, loss = moved_model(**options)
    implicit, before = at_rate(model, penalty, 10**exponent), penalty().item()
    for _ in range(30):
        assert step(model, implicit, loss).isfinite()
    assert penalty().item() < before / 5


def test_a_bias_that_was_frozen_later_gets_no_gradient():
    model, penalty, loss = moved_model(curvature="kfac")
    model[0].bias.requires_grad_(False)
    loss().backward()
    at_rate(model, penalty, 1e6).add_to_grads_()
    assert model[0].bias.grad is None
    assert model[0].weight.grad.abs().max() < 100
