"""What loops and tools expect of any torch optimizer."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import clkernels as ck
from clkernels.optim import NaturalGradient, Refresh
from tests.helpers import flat, relative_error

INPUTS = torch.randn(12, 5, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(12) % 3


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3))


def refresh(model, *curvature, **options):
    inner = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    return Refresh(inner, model, *curvature, **{"lr": 0.3, "interval": 1} | options)


def closure_of(model, parts=1, scale=lambda loss: loss):
    def closure():
        model.zero_grad()
        for inputs, labels in zip(INPUTS.chunk(parts), LABELS.chunk(parts), strict=True):
            loss = F.cross_entropy(model(inputs), labels) / parts
            scale(loss).backward()
        return loss

    return closure


@given(st.sampled_from([1, 2, 3, 4]), st.floats(0.01, 2), st.booleans())
def test_micro_batches_clipping_and_a_scaler_give_the_formula(parts, limit, scaled):
    model, twin = network(), network().double()
    start, scaler = flat(model.parameters()), torch.amp.GradScaler("cpu", 64, enabled=scaled)
    optimizer, closure = refresh(model, scaler=scaler), closure_of(model, parts, scaler.scale)
    closure()
    optimizer.refresh_gradients(closure)
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), limit)
    scaler.step(optimizer)
    gradient = torch.zeros_like(start)
    for _ in range(2):
        nn.utils.vector_to_parameters(start + 0.3 * gradient, twin.parameters())
        loss = F.cross_entropy(twin(INPUTS.double()), LABELS)
        gradient = flat(torch.autograd.grad(loss, twin.parameters()))
    wanted = -0.1 * gradient * min(1, limit / (gradient.norm() + 1e-6))
    assert relative_error(flat(model.parameters()) - start, wanted) < 2e-4
    assert optimizer.steps == 1


def test_loops_that_would_take_a_wrong_step_are_refused():
    model, scaler = network(), torch.amp.GradScaler("cpu")
    closure_of(model)()
    with pytest.raises(RuntimeError, match="added to earlier gradients"):
        refresh(model).step(lambda: F.cross_entropy(model(INPUTS), LABELS).backward())
    optimizer, closure = refresh(model, scaler=scaler), closure_of(model, scale=scaler.scale)
    closure()
    optimizer.refresh_gradients(closure)
    with pytest.raises(RuntimeError, match="still scaled"):
        optimizer.step()
    scaler.unscale_(optimizer.optimizer)
    with pytest.raises(RuntimeError, match="unscale_ was called before"):
        optimizer.step(closure)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("curvature", ["diagonal", "kfac"])
@pytest.mark.parametrize(
    "make",
    [refresh, lambda model, kind: NaturalGradient(model.parameters(), model, curvature=kind)],
    ids=["refresh", "natural"],
)
def test_a_distributed_checkpoint_resumes_to_the_same_bits(tmp_path, make, curvature):
    runs = saved, restored = [(model, make(model, curvature)) for model in (network(), network())]
    saved[1].step(closure_of(saved[0]))
    saved[1].update_curvature([(INPUTS, LABELS)])
    keys = "model_state_dict", "optim_state_dict"
    dcp.save(dict(zip(keys, get_state_dict(*saved), strict=True)), checkpoint_id=tmp_path)
    state = dict(zip(keys, get_state_dict(*restored), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(*restored, **state)
    for model, optimizer in runs:
        optimizer.step(closure_of(model))
    assert torch.equal(flat(saved[0].parameters()), flat(restored[0].parameters()))


def test_state_dict_hooks_fire_in_order_and_may_replace_the_state():
    optimizer, seen = refresh(network()), []
    optimizer.register_state_dict_pre_hook(lambda _: seen.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, state: {"mine": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["mine"])
    optimizer.register_load_state_dict_post_hook(lambda own: seen.append(own.steps))
    optimizer.steps = 7
    state, optimizer.steps = optimizer.state_dict(), 0
    optimizer.load_state_dict(state)
    assert seen == ["saving", 7]


@pytest.mark.parametrize("curvature", ["diagonal", "kfac"])
@pytest.mark.parametrize("prefix", ["_orig_mod", "module"])
@pytest.mark.parametrize("wrapped_first", [True, False])
def test_a_wrappers_prefix_does_not_hide_the_curvature(curvature, prefix, wrapped_first):
    wrapper = nn.Sequential()
    wrapper.add_module(prefix, network())
    models = [wrapper, network()][:: 1 if wrapped_first else -1]
    first, second = (refresh(model, curvature) for model in models)
    first.update_curvature([(INPUTS, LABELS)])
    second.load_state_dict(first.state_dict())
    for optimizer in (first, second):
        optimizer.step(closure_of(optimizer.model))
    assert torch.equal(*(flat(model.parameters()) for model in models))


OPTIMIZERS = "ASGD Adadelta Adafactor Adagrad Adam Adamax LBFGS NAdam RAdam RMSprop Rprop SGD"


@pytest.mark.parametrize("name", OPTIMIZERS.split())
def test_a_head_grows_under_any_optimizer_and_loads_its_earlier_state(name):
    def started(model):
        return Refresh(getattr(torch.optim, name)(model.parameters(), lr=0.05), model, interval=1)

    optimizer = started(model := network())
    optimizer.step(closure_of(model))
    earlier = copy.deepcopy(optimizer.state_dict())
    ck.nn.grow_linear(model[2], 5, optimizer)
    resumed = started(rebuilt := copy.deepcopy(model))
    resumed.load_state_dict(earlier)
    optimizer.step(closure_of(model))
    resumed.step(closure_of(rebuilt))
    assert model[2].weight[3:].all()
    assert torch.equal(flat(rebuilt.parameters()), flat(model.parameters()))


def test_a_lazy_layer_takes_the_step_of_a_sized_one():
    lazy, sized = nn.LazyLinear(3), nn.Linear(5, 3)
    optimizers = refresh(lazy), refresh(sized)
    closures = closure_of(lazy), closure_of(sized)

    def copy_once(*_):
        sized.load_state_dict(lazy.state_dict())
        hook.remove()

    hook = lazy.register_forward_hook(copy_once)
    for optimizer, closure in zip(optimizers, closures, strict=True):
        optimizer.step(closure)
    assert torch.equal(flat(lazy.parameters()), flat(sized.parameters()))
