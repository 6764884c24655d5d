"""Without a preset, the ascent and its noise follow the optimizer's learning rate."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from clkernels.integrations import Continual
from clkernels.optim import Refresh
from tests.helpers import flat

BATCH = (
    torch.randn(16, 6, generator=torch.Generator().manual_seed(0)).double(),
    torch.arange(16) % 3,
)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).double()


def sgd(model, rate):
    """The first layer has that rate, and the head a large one."""
    groups = [{"params": model[0].parameters(), "lr": rate}, {"params": model[2].parameters()}]
    return torch.optim.SGD(groups, 0.5)


def measured(rate, **options):
    model = network()
    optimizer = Refresh(sgd(model, rate), model, **options)
    optimizer.update_curvature([BATCH])
    return optimizer


def backward(model):
    model.zero_grad()
    F.cross_entropy(model(BATCH[0]), BATCH[1]).backward()
    return flat(model.parameters())


def ascent(optimizer):
    visited = []
    optimizer.step(lambda: visited.append(backward(optimizer.model)))
    return visited[1] - visited[0]


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5 * float(wanted.abs().max()))


@given(st.floats(1e-6, 1), st.sampled_from(["diagonal", "kfac"]), st.booleans())
def test_the_whole_ascent_shrinks_with_the_smallest_rate(rate, curvature, as_tensor):
    papers = ascent(measured(rate, curvature=curvature, preset="paper"))
    found = ascent(measured(torch.tensor(rate) if as_tensor else rate, curvature=curvature))
    assert_same(found, min(1, rate / 0.03) * papers)


def test_a_usual_rate_gives_the_papers_bits():
    assert torch.equal(ascent(measured(0.03)), ascent(measured(0.03, preset="paper")))


@pytest.mark.parametrize("options", [{"lr": 0.1}, {"temperature": 0.5}, {"temperature": None}])
def test_a_given_option_is_not_scaled(options):
    wanted = {"lr": 3e-4, "temperature": 0.01 / 16} | options
    assert_same(ascent(measured(3e-4, **options)), ascent(measured(3e-4, preset="paper", **wanted)))


def test_a_frozen_group_does_not_count():
    ours, papers = measured(0.0), measured(0.0, preset="paper")
    for optimizer in (ours, papers):
        optimizer.model[0].requires_grad_(False)
    assert torch.equal(ascent(ours), ascent(papers))


def test_a_stored_state_keeps_its_rule():
    old, new, again = measured(1e-4).state_dict(), measured(1e-4), measured(1e-4)
    new.load_state_dict(copy.deepcopy(old))
    assert torch.equal(ascent(pickle.loads(pickle.dumps(new))), ascent(measured(1e-4)))
    del old["refresh"]["scaled"]
    new.load_state_dict(old)
    again.load_state_dict(new.state_dict())
    assert torch.equal(ascent(again), ascent(measured(1e-4, preset="paper")))


def test_an_integration_follows_the_loops_optimizer():
    def ascent_under(refresh):
        model, visited = network(), []
        continual = Continual(model, refresh=refresh)
        continual.refresh.update_curvature([BATCH])
        continual.begin_task([BATCH])
        start = backward(model)
        continual.complete_gradients(
            sgd(model, 3e-5), [BATCH], lambda *_: visited.append(backward(model))
        )
        return visited[0] - start

    assert_same(ascent_under(True), 1e-3 * ascent_under({"preset": "paper"}))
