import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import clkernels as ck
from clkernels.curvature import kfac_collectors, moments
from clkernels.curvature.running.kfac import running_curvature
from clkernels.curvature.samples import Estimate
from tests.curvature import networks
from tests.helpers import flat, relative_error

INPUTS = torch.randn(11, 4, 6, 6, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(11) % 3


def batches(size=4):
    return list(zip(INPUTS.split(size), LABELS.split(size), strict=True))


def factors_by_hooks(model, name):
    """One sample at a time, in float64, with true labels."""
    model = copy.deepcopy(model).double().eval()
    layer, seen, a, g, reached = model.get_submodule(name), [], 0, 0, 0
    layer.register_forward_hook(lambda _, args, out: seen.append((args[0], out)) or out.clone())
    for sample, label in batches(1):
        loss = F.cross_entropy(model(sample.double()), label)
        inputs, outputs = seen[0]
        (delta,) = torch.autograd.grad(loss, outputs)
        seen.clear()
        if not len(inputs):
            continue
        reached += 1
        if not isinstance(layer, nn.Linear):  # a convolution with unit weights gives the patches
            units = torch.eye(layer.weight[0].numel()).double().view(-1, *layer.weight.shape[1:])
            inputs = layer._conv_forward(inputs, units, None).flatten(2).mT
            delta = delta.flatten(2).mT
        inputs, delta = inputs.flatten(0, -2), delta.flatten(0, -2)
        inputs = inputs if layer.bias is None else F.pad(inputs, (0, 1), value=1)
        a, g = a + inputs.T @ inputs / len(inputs), g + delta.T @ delta
    return a / reached, g / len(INPUTS)


def gradient_matrices(model, layer):
    for sample, label in batches(1):
        loss = F.cross_entropy(model.eval()(sample), label)
        grads = torch.autograd.grad(loss, list(layer.parameters()))
        yield torch.cat([grad.reshape(len(grad), -1) for grad in grads], 1)


@pytest.mark.parametrize(
    "name", networks.WITH_CLOSED_FORMS | networks.IRREGULAR | networks.NEEDING_THE_GENERAL_PATH
)
def test_each_parameter_is_factored_right_or_listed_with_its_diagonal(name):
    model = networks.build(name)
    factors = ck.curvature.kfac_factors(model, batches(), kind="empirical")
    diagonal = ck.curvature.diagonal_fisher(model, batches(), kind="empirical")
    factored = [part for layer in factors.layers.values() for part in layer if part]
    assert sorted([*factored, *factors.fallbacks]) == sorted(diagonal)
    for layer, pair in factors.items():
        if "attention" not in name:  # its projections call no module
            assert max(map(relative_error, pair, factors_by_hooks(model, layer))) < 1e-5
    assert factors.diagonal.keys() == factors.fallbacks.keys()
    assert all(relative_error(f, diagonal[n]) < 1e-5 for n, f in factors.diagonal.items())


@pytest.mark.parametrize(
    ("name", "factored", "parameter", "reason"),
    [
        ("convolutions", 5, "1.weight", "grouped"),
        ("timm vit", 6, "cls_token", "no linear layer or convolution"),
        ("tied weights", 1, "0.weight", "shared"),
        ("attention", 5, "1.norm1.weight", "no linear layer"),
        ("recurrent", 1, "a.weight_ih_l0", "other than one plain call"),
        ("batch statistics", 0, "0.weight", "samples interact"),
    ],
)
def test_the_coverage_gives_the_reason(name, factored, parameter, reason):
    factors = ck.curvature.kfac_factors(networks.build(name), batches())
    assert len(factors) == factored
    assert reason in factors.fallbacks[parameter]


@pytest.mark.parametrize("kind", ["empirical", "weighted", "exact"])
def test_for_one_sample_of_a_linear_layer_it_is_the_exact_fisher(kind):
    model = networks.build("mlp").double()
    sample, label = INPUTS[:1].double(), LABELS[:1]
    a, g = ck.curvature.kfac_factors(model, [(sample, label)], kind=kind)["4"]
    logs, expected = model(sample)[0].log_softmax(0), 0
    for y in range(3) if kind == "exact" else label.tolist():
        weight, bias = torch.autograd.grad(logs[y], list(model[4].parameters()), retain_graph=True)
        gradient = torch.cat([weight, bias[:, None]], 1).flatten()
        expected = expected + gradient.outer(gradient) * (
            1 if kind == "empirical" else logs[y].exp()
        )
    assert relative_error(torch.kron(g, a), expected) < 1e-12


@pytest.mark.parametrize("size", [1, 7])
@pytest.mark.parametrize("name", ["convolutions", "tokens"])
def test_neither_batches_nor_blocks_change_it_and_the_model_is_untouched(monkeypatch, name, size):
    model = networks.build(name)
    whole = ck.curvature.kfac_factors(model, batches(11), kind="exact")
    monkeypatch.setattr(moments, "_BLOCK", 5)
    monkeypatch.setattr(moments, "_STRIP", 4)
    monkeypatch.setattr(moments, "_DEPTH", 30)
    monkeypatch.setattr(kfac_collectors, "_PATCH_ELEMENTS", 1000)
    with torch.inference_mode():
        parts = ck.curvature.kfac_factors(model, iter(batches(size)), kind="exact")
    assert max(relative_error(flat(parts[layer]), flat(whole[layer])) for layer in whole) < 1e-5
    assert model.training
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("curvature", ["kfac", "ekfac"])
def test_a_head_keeps_its_factors_through_tasks_that_do_not_use_it(curvature):
    model = networks.build("a head for each task")
    first, second = ((INPUTS.abs() * sign, LABELS) for sign in (-1, 1))
    penalties = [ck.objective.WeightPenalty(model, curvature) for _ in range(3)]
    for penalty, tasks in zip(penalties, ([first], [first, second], [second, first]), strict=True):
        for task in tasks:
            penalty.update([task])
    model.heads[0].weight.data += torch.randn(2, 144)
    alone, *others = (penalty().item() for penalty in penalties)
    assert alone > 0.1
    assert others == pytest.approx([alone, alone], rel=1e-4)
    assert set(penalties[1].coverage().values()) == {curvature}


def test_a_layer_that_is_too_wide_says_so():
    with pytest.warns(UserWarning, match=r"wider than 100.*1.weight \(145\)"):
        factors = ck.curvature.kfac_factors(networks.build("mlp"), batches(), widest=100)
    assert list(factors) == ["4"]
    assert "145 wide, past the limit of 100" in factors.fallbacks["1.bias"]


def test_a_layer_whose_use_changes_is_refused():
    model = networks.Wired(lambda m, x: m.a(m.a(x) if len(x) == 1 else x), a=nn.Linear(6, 6))
    model(INPUTS)
    with pytest.raises(ValueError, match=r"a\.bias is used in another way"):
        ck.curvature.kfac_factors(model, batches(5))


@pytest.mark.parametrize("source", ["torchvision", "timm"])
def test_unmodified_models_with_frozen_parts(source):
    if source == "timm":
        model, frozen = timm.create_model("test_resnet"), "conv1.0"
    else:
        model, frozen = torchvision.models.squeezenet1_1(num_classes=3), "features.0"
    model.get_submodule(frozen).requires_grad_(False)
    factors = ck.curvature.kfac_factors(model, [(torch.randn(3, 3, 32, 32), None)])
    modules = dict(model.named_modules())
    layers = {name for name, m in modules.items() if isinstance(m, nn.Conv2d | nn.Linear)}
    assert factors.keys() == layers - {frozen}
    assert all(isinstance(modules[n.rpartition(".")[0]], nn.BatchNorm2d) for n in factors.fallbacks)


@pytest.mark.parametrize(("name", "layer"), [("convolutions", "0"), ("tokens", "2"), ("mlp", "4")])
def test_ekfac_is_the_second_moment_in_the_eigenbasis_summed_over_tasks(name, layer):
    model = networks.build(name)
    running = running_curvature(model, "ekfac", Estimate("empirical"), 0.5, None)
    running.update(iter(batches()), None)
    first = running.blocks[layer].factor

    def measured(factor):
        gradients = torch.stack(list(gradient_matrices(model, model.get_submodule(layer))))
        return (factor.g_vectors.T @ gradients @ factor.a_vectors).square().mean(0)

    assert relative_error(first.scales, measured(first)) < 1e-4
    nn.init.normal_(model[0 if name != "mlp" else 1].weight, std=0.2)
    running.update(batches(), None)
    second = running.blocks[layer].factor
    old, new = (torch.kron(factor.g_vectors, factor.a_vectors) for factor in (first, second))
    carried = (new.T @ old @ first.scales.flatten().diag() @ old.T @ new).diagonal()
    assert (
        relative_error(second.scales.flatten(), measured(second).flatten() + 0.5 * carried) < 1e-4
    )


def test_the_running_fisher_grows_with_the_tasks_and_not_with_their_square():
    running, scales = (
        running_curvature(networks.build("tokens"), "kfac", Estimate("exact"), 1.0, None),
        [],
    )
    for _ in range(3):
        running.update(batches(), None)
        scales.append(running.blocks["0"].factor.scales)
    assert relative_error(scales[2], 3 * scales[0]) < 1e-5
