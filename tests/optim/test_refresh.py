import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import clkernels as ck
from clkernels.optim import Refresh
from tests.helpers import flat, relative_error

INPUTS = torch.randn(16, 6, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(16) % 3


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def refresh(model, lr=0.1, momentum=0.0, ascent_lr=None, **options):
    if ascent_lr is not None:
        options["lr"] = ascent_lr
    return Refresh(torch.optim.SGD(model.parameters(), lr, momentum=momentum), model, **options)


def closure_of(model, visited=None, rows=slice(None), scale=lambda loss: loss):
    def closure():
        model.zero_grad()
        if visited is not None:
            visited.append(flat(model.parameters()))
        loss = F.cross_entropy(model(INPUTS[rows]), LABELS[rows])
        scale(loss).backward()
        return loss

    return closure


def gradient_at(model, weights, rows=slice(None)):
    twin = copy.deepcopy(model).double()
    nn.utils.vector_to_parameters(weights, twin.parameters())
    loss = F.cross_entropy(twin(INPUTS[rows].double()), LABELS[rows])
    return flat(torch.autograd.grad(loss, twin.parameters()))


def fisher_of(model, kind):
    return flat(ck.curvature.diagonal_fisher(model, [(INPUTS, LABELS)], kind=kind).values())


@pytest.mark.parametrize("ascents", [1, 3])
@pytest.mark.parametrize("restore", [True, False])
def test_a_paper_step_is_the_formula(model, ascents, restore):
    optimizer = refresh(
        model,
        ascent_lr=1,
        temperature=0,
        fisher_kind="exact",
        ascent_steps=ascents,
        restore=restore,
    )
    optimizer.update_curvature([(INPUTS, LABELS)])
    fisher = fisher_of(model, "exact")
    start = unlearned = flat(model.parameters())
    for _ in range(ascents):
        unlearned = unlearned + gradient_at(model, unlearned) / (fisher / fisher.mean() + 1)
    expected = (start if restore else unlearned) - 0.1 * gradient_at(model, unlearned)
    original_loss = F.cross_entropy(model(INPUTS), LABELS)
    assert torch.equal(optimizer.step(closure_of(model)), original_loss)
    assert relative_error(flat(model.parameters()) - start, expected - start) < 1e-5


def test_an_official_step_is_the_formula(model):
    model.double()
    optimizer, visited = refresh(model, preset="official", temperature=0), []
    model.register_forward_pre_hook(lambda _, args: args[0].double())
    for _ in range(2):
        optimizer.update_curvature([(INPUTS, LABELS)])
    fisher = (1 + 1e-5) * fisher_of(model, "weighted")
    start, sizes = flat(model.parameters()), [param.numel() for param in model.parameters()]
    pairs = zip(start.split(sizes), gradient_at(model, start, slice(8)).split(sizes), strict=True)
    ascent = 1e-5 * flat([w.norm() * g / g.norm() for w, g in pairs]) / (1 + 1e-3 * fisher)
    expected = start + ascent - 0.1 * gradient_at(model, start + ascent)
    optimizer.step(closure_of(model, visited), closure_of(model, rows=slice(8)))
    assert relative_error(visited[0] - start, ascent) < 1e-9
    assert relative_error(flat(model.parameters()) - start, expected - start) < 1e-9


@pytest.mark.parametrize(
    ("preset", "spread"), [("paper", (2 * 0.03 / 16) ** 0.5), ("official", 1e-8)]
)
def test_noise_starts_with_the_first_estimate_and_has_the_presets_size(preset, spread):
    model = nn.Linear(5000, 3, bias=False).double()
    inputs = F.pad(INPUTS.double(), (0, 4994))  # most weights have no gradient and no curvature
    optimizer, seen = refresh(model, lr=0, preset=preset, interval=1), []

    def closure():
        model.zero_grad()
        seen.append(model.weight[:, 6:].detach().clone())
        F.cross_entropy(model(inputs), LABELS).backward()

    optimizer.step(closure)
    optimizer.update_curvature([(inputs, LABELS)])
    optimizer.step(closure)
    assert torch.equal(seen[0], seen[1])
    assert float((seen[3] - seen[2]).std()) == pytest.approx(spread, rel=0.03)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_are_restored_exactly_and_every_second_step_refreshes(model, dtype):
    model.to(dtype).register_forward_pre_hook(lambda _, args: args[0].to(dtype))
    optimizer, visited = refresh(model, lr=0, preset="paper"), []
    optimizer.update_curvature([(INPUTS, LABELS)])
    start = flat(model.parameters())
    for _ in range(4):
        optimizer.step(closure_of(model, visited))
    assert [torch.equal(weights, start) for weights in visited] == [True, False, True] * 2


@pytest.mark.parametrize("options", [{}, {"ascent_steps": 2}, {"preset": "official"}])
def test_batchnorm_moves_once_at_the_original_weights(model, options):
    twin = copy.deepcopy(model)
    twin(INPUTS)
    refresh(model, **options).step(closure_of(model))
    assert torch.equal(flat(model.buffers()), flat(twin.buffers()))


def test_a_failing_closure_leaves_the_weights_restored(model):
    start, visited = flat(model.parameters()), []
    closure = closure_of(model, visited, scale=lambda loss: loss if len(visited) < 2 else None)
    with pytest.raises(AttributeError):
        refresh(model).step(closure)
    assert torch.equal(flat(model.parameters()), start)


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "RMSprop", "LBFGS"])
def test_any_optimizer_is_itself_when_the_ascent_is_zero(model, kind):
    twin = copy.deepcopy(model)
    plain, inner = (getattr(torch.optim, kind)(m.parameters(), lr=0.01) for m in (twin, model))
    optimizer = Refresh(inner, model, lr=0.0)
    for _ in range(3):
        assert torch.equal(optimizer.step(closure_of(model)), plain.step(closure_of(twin)))
    assert torch.equal(flat(model.state_dict().values()), flat(twin.state_dict().values()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrapped", [True, False])
def test_schedulers_groups_frozen_and_unused_parameters(model, wrapped):
    model.spare = nn.Parameter(torch.ones(2))
    model[0].requires_grad_(False)
    optimizer = Refresh(torch.optim.SGD([model.spare, *model[:2].parameters()], 0.4), model)
    optimizer.add_param_group({"params": model[3].parameters(), "lr": 0.8})
    scheduler = torch.optim.lr_scheduler.StepLR(
        optimizer if wrapped else optimizer.optimizer, 1, 0.5
    )
    optimizer.update_curvature([(INPUTS, LABELS)])
    visited = []
    for _ in range(2):
        optimizer.step(closure_of(model, visited))
        scheduler.step()
    assert [group["lr"] for group in optimizer.optimizer.param_groups] == [0.1, 0.2]
    changed = (torch.stack(visited) != visited[0]).any(0)
    assert not changed[:50].any()
    assert changed[50:].all()
    assert copy.deepcopy(optimizer).param_groups[1]["lr"] == 0.2


def test_sparse_gradients():
    model = nn.Embedding(3, 3, sparse=True)
    optimizer = refresh(model, lr=0, restore=False, ascent_lr=1)
    before = model.weight.detach().clone()
    optimizer.step(lambda: (model.zero_grad(), model(torch.tensor([1])).sum().backward()))
    torch.testing.assert_close(
        model.weight - before, torch.tensor([0.0, 1, 0])[:, None].expand(3, 3)
    )


def test_a_state_dict_resumes_to_the_same_bits(model):
    def start(network, seed):
        return refresh(network, momentum=0.9, generator=torch.Generator().manual_seed(seed))

    def train(network, optimizer):
        for _ in range(3):
            optimizer.step(closure_of(network))
        optimizer.update_curvature([(INPUTS, LABELS)])

    optimizer, file = start(model, 1), io.BytesIO()
    train(model, optimizer)
    torch.save(optimizer.state_dict(), file)
    twin = copy.deepcopy(model)
    resumed = start(twin, 2)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for _ in range(2):
        train(model, optimizer)
        train(twin, resumed)
    assert torch.equal(flat(twin.parameters()), flat(model.parameters()))
    assert resumed.param_groups is resumed.optimizer.param_groups


def test_a_grown_head_keeps_its_curvature_and_momentum(model):
    optimizer = refresh(model, momentum=0.9, interval=1)
    optimizer.step(closure_of(model))
    momentum = optimizer.state[model[3].bias]["momentum_buffer"].clone()
    optimizer.update_curvature([(INPUTS, LABELS)])
    old = optimizer.state_dict()["refresh"]["curvature"]["fisher"]["3.weight"]
    for param in model[3].parameters():
        param.data = torch.cat([param.data, torch.zeros_like(param[:2])])
    optimizer.step(closure_of(model))
    new = optimizer.state_dict()["refresh"]["curvature"]["fisher"]["3.weight"]
    assert torch.equal(new, F.pad(old, (0, 0, 0, 2)))
    expected = 0.9 * F.pad(momentum, (0, 2)) + model[3].bias.grad
    torch.testing.assert_close(optimizer.state[model[3].bias]["momentum_buffer"], expected)


def test_autocast_with_a_scaler_equals_autocast_alone(model):
    scaler, twin = torch.amp.GradScaler("cpu", init_scale=256.0), copy.deepcopy(model)
    scaled = refresh(model, ascent_steps=2, scaler=scaler)
    plain = refresh(twin, ascent_steps=2)
    start = flat(model.parameters())
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(3):
            scaled.step(closure_of(model, scale=scaler.scale))
            plain.step(closure_of(twin))
    assert relative_error(flat(model.parameters()) - start, flat(twin.parameters()) - start) < 1e-6


def test_the_second_pass_under_autocast_sees_the_unlearned_weights(model):
    losses, closure = [], closure_of(model)
    optimizer = refresh(model.eval(), ascent_lr=1)
    model[1].requires_grad_(False)
    with torch.autocast("cpu", torch.bfloat16):
        optimizer.step(lambda: losses.append(closure().item()))
    assert losses[1] > losses[0] + 0.05


@pytest.mark.parametrize("restore", [True, False])
@pytest.mark.parametrize("overflowing_pass", [1, 2])
def test_an_overflow_in_either_pass_restores_and_skips(model, restore, overflowing_pass):
    scaler, visited = torch.amp.GradScaler("cpu", init_scale=256.0), []
    optimizer = refresh(model, momentum=0.9, restore=restore, scaler=scaler)

    def scale(loss):
        return scaler.scale(loss) * (torch.inf if len(visited) == overflowing_pass else 1)

    optimizer.step(closure_of(model, visited, scale=scale))
    assert torch.equal(flat(model.parameters()), visited[0])
    assert visited[1].isfinite().all()
    assert (scaler.get_scale(), dict(optimizer.state)) == (128, {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"damping": 0}, "damping must be positive"),
        ({"interval": 0}, "interval must be"),
        ({"preset": "best"}, "unknown preset"),
        ({"curvature": "full"}, "unknown curvature"),
        ({"gamma": 1}, "no option 'gamma'"),
        ({"fisher_kind": "true"}, "unknown kind"),
    ],
)
def test_bad_options(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        refresh(model, **options)


def test_a_step_without_a_closure_says_what_to_do(model):
    with pytest.raises(TypeError, match="needs a closure"):
        refresh(model).step()
