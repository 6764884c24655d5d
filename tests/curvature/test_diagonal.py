import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import clkernels as ck
from clkernels.curvature import diagonal, diagonal_fisher
from clkernels.curvature.per_sample import closed_forms
from tests.curvature import networks
from tests.helpers import flat, relative_error


def data(count):
    return torch.randn(count, 4, 6, 6), torch.randint(networks.CLASSES, (count,))


def batches(inputs, labels, size):
    return zip(inputs.split(size), labels.split(size), strict=True)


def by_definition(model, inputs, labels, kind):
    model = copy.deepcopy(model).cpu().double().eval()
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    fisher = {name: torch.zeros_like(param) for name, param in params.items()}
    for sample, label in zip(inputs.double().clone(), labels, strict=True):
        for target in range(networks.CLASSES) if kind == "exact" else [label]:
            log_p = model(sample[None].clone()).log_softmax(1)[0, target]
            weight = 1 if kind == "empirical" else log_p.exp().item()
            grads = torch.autograd.grad(log_p, list(params.values()), materialize_grads=True)
            for name, grad in zip(params, grads, strict=True):
                fisher[name] += weight * grad.to_dense().square() / len(inputs)
    return fisher


def assert_same(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name in expected:
        assert relative_error(found[name], expected[name]) < tolerance, name


@pytest.fixture(autouse=True)
def _no_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("kind", ["empirical", "weighted", "exact"])
@pytest.mark.parametrize("name", networks.WITH_CLOSED_FORMS)
def test_closed_forms_match_a_float64_loop(fused_device, monkeypatch, name, kind):
    monkeypatch.delattr(diagonal, "_one_by_one")
    model, (inputs, labels) = networks.build(name).to(fused_device), data(9)
    found = diagonal_fisher(model, batches(inputs, labels, 4), kind=kind)
    assert_same(found, by_definition(model, inputs, labels, kind))


@pytest.mark.parametrize(("kind", "batch_size"), [("empirical", 4), ("exact", 2), ("weighted", 1)])
@pytest.mark.parametrize("name", networks.IRREGULAR)
def test_shared_and_rearranged_layers_need_no_loop(
    fused_device, monkeypatch, name, kind, batch_size
):
    monkeypatch.delattr(diagonal, "_one_by_one")
    model, (inputs, labels) = networks.build(name).to(fused_device), data(9)
    found = diagonal_fisher(model, batches(inputs, labels, batch_size), kind=kind)
    assert_same(found, by_definition(model, inputs, labels, kind))


def test_rows_find_their_samples_in_a_batch_of_more_than_64(monkeypatch):
    monkeypatch.delattr(diagonal, "_one_by_one")
    model, (inputs, labels) = networks.build("experts"), data(70)
    found = diagonal_fisher(model, [(inputs, labels)], kind="empirical")
    assert_same(found, by_definition(model, inputs, labels, "empirical"))


@pytest.mark.parametrize("batch_size", [2, 4])
@pytest.mark.parametrize("kind", ["empirical", "exact"])
@pytest.mark.parametrize("name", networks.NEEDING_THE_GENERAL_PATH)
def test_every_other_model_matches_it_too(fused_device, name, kind, batch_size):
    model, (inputs, labels) = networks.build(name).to(fused_device), data(10)
    found = diagonal_fisher(model, batches(inputs, labels, batch_size), kind=kind)
    assert_same(found, by_definition(model, inputs, labels, kind))


@pytest.mark.parametrize("batch_size", [1, 7, 32])
def test_the_batch_size_does_not_matter(batch_size):
    model, (inputs, labels) = networks.build("convolutions"), data(70)
    found = diagonal_fisher(model, batches(inputs, labels, batch_size), kind="empirical")
    assert_same(found, by_definition(model, inputs, labels, "empirical"))


@pytest.mark.parametrize("name", ["tokens", "convolutions"])
def test_a_small_workspace_bounds_the_per_sample_gradients(monkeypatch, name):
    monkeypatch.setitem(closed_forms._WORKSPACE, "cpu", 20)
    model, (inputs, labels) = networks.build(name), data(5)
    found = diagonal_fisher(model, [(inputs, labels)], kind="empirical")
    assert_same(found, by_definition(model, inputs, labels, "empirical"))


def test_memory_does_not_hold_a_gradient_for_each_sample():
    model = networks.chain(nn.Linear(512, 512))
    inputs = torch.randn(64, 2, 512)
    model(inputs)
    with torch.profiler.profile(profile_memory=True) as profile:
        diagonal_fisher(model, [(inputs, None)])
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 4 << 20  # not 64 MiB


def test_sampled_labels_average_to_the_exact_fisher_and_follow_the_generator():
    model, (inputs, labels) = networks.build("mlp"), data(4)
    many = inputs.repeat(4000, 1, 1, 1), labels.repeat(4000)
    first, second = (
        diagonal_fisher(model, batches(*many, size), generator=torch.Generator().manual_seed(1))
        for size in (1000, 3001)
    )
    assert_same(first, by_definition(model, inputs, labels, "exact"), tolerance=0.04)
    assert_same(first, second)


def test_the_model_is_left_as_it_was():
    model, (inputs, labels) = networks.build("norms"), data(6)
    model[2].eval()
    model(inputs).sum().backward()

    def snapshot():
        tensors = [*model.state_dict().values(), *(param.grad for param in model.parameters())]
        hooks = [len(m._forward_hooks) + len(m._backward_hooks) for m in model.modules()]
        return flat(tensors).tolist(), [module.training for module in model.modules()], hooks

    before = snapshot()
    with torch.inference_mode(), torch.autocast("cpu"):
        found = diagonal_fisher(model, [(inputs, labels)], kind="empirical")
    with pytest.raises(ValueError, match="labels run from 3 to"):
        diagonal_fisher(model, [(inputs, labels + 3)], kind="empirical")
    assert snapshot() == before
    assert_same(found, by_definition(model, inputs, labels, "empirical"))


def test_frozen_parameters_are_left_out_and_unused_ones_are_zero():
    model, (inputs, labels) = networks.build("convolutions"), data(5)
    model[0].requires_grad_(False)
    model[1].weight.requires_grad_(False)
    expected = by_definition(model, inputs, labels, "empirical")
    model.spare = nn.Parameter(torch.ones(2))
    model.to(memory_format=torch.channels_last)
    found = diagonal_fisher(model, [(inputs, labels)], kind="empirical")
    assert not found.pop("spare").any()
    assert found["2.weight"].stride() == model[2].weight.stride()
    assert_same(found, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.05)])
def test_other_precisions(dtype, tolerance):
    model, (inputs, labels) = networks.build("norms").to(dtype), data(16)
    found = diagonal_fisher(model, [(inputs.to(dtype), labels)], kind="empirical")
    assert {fisher.dtype for fisher in found.values()} == {
        torch.promote_types(dtype, torch.float32)
    }
    assert_same(found, by_definition(model, inputs.to(dtype), labels, "empirical"), tolerance)


def test_a_module_that_does_more_in_train_is_told_to_train_again():
    model, modes = networks.build("mlp"), []
    model[1].train = modes.append
    diagonal_fisher(model, [data(2)])
    assert modes == [False, True]


def test_a_reentrant_checkpoint_is_refused():
    model = networks.Wired(
        lambda m, x: checkpoint(m.a, x.requires_grad_(), use_reentrant=True), a=nn.Linear(6, 6)
    )
    model(data(2)[0])
    with pytest.raises(ValueError, match="use_reentrant=False"):
        diagonal_fisher(model, [data(2)])


def test_a_compiled_model():
    model, (inputs, labels) = networks.build("mlp"), data(5)
    expected = by_definition(model, inputs, labels, "empirical")
    model.compile(backend="eager")
    assert_same(diagonal_fisher(model, [(inputs, labels)], kind="empirical"), expected)


@pytest.mark.parametrize(
    ("given", "kind", "message"),
    [
        ([], "sampled", "no samples"),
        ([data(2)], "true", "unknown kind"),
        ([data(2)[0]], "sampled", "pairs"),
        ([(data(2)[0], None)], "weighted", "integer labels"),
    ],
)
def test_bad_input(given, kind, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ck.curvature.diagonal_fisher(networks.build("mlp"), given, kind=kind)
