import copy
import gc
import pickle
import weakref

import pytest
import timm
import torch
import torchvision
from torch import nn

import clkernels as ck
from clkernels.ops import transformer
from tests.helpers import flat, relative_error

pytestmark = pytest.mark.usefixtures("slow_blas")
CONVOLUTION, ATTENTION = {"conv3x3", "conv3x3_backward"}, {"attention", "attention_backward"}


def small():
    return nn.Sequential(
        nn.Conv2d(32, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(32 * 64, 80),
    )


def images(count=16):
    return torch.randn(count, 32, 8, 8)


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=128, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config), torch.randint(50, (4, 40))


def with_lora():
    peft, (model, tokens) = pytest.importorskip("peft"), gpt2()
    config = peft.LoraConfig(fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(ck.nn.accelerate(model), config), tokens


def resnet(layout):
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 10)
    for layer in model.modules():  # Rounding could switch a ReLU, and so change a gradient.
        if hasattr(layer, "relu"):
            layer.relu = nn.Softplus()
    return model.to(memory_format=layout), torch.randn(5, 3, 60, 68)


def vit():
    sizes = {"embed_dim": 192, "depth": 2, "num_heads": 3}
    return timm.models.VisionTransformer(32, 4, **sizes), torch.randn(4, 3, 32, 32)


def encoder():
    layer = nn.TransformerEncoderLayer(192, 3, 256, activation=nn.GELU(), batch_first=True)
    return nn.Sequential(layer, nn.Linear(192, 3)), torch.randn(8, 70, 192)


MODELS = {
    "resnet": (lambda: resnet(torch.contiguous_format), CONVOLUTION),
    "channels-last": (lambda: resnet(torch.channels_last), CONVOLUTION | {"linear"}),
    "vit": (vit, ATTENTION | {"linear", "gelu"}),
    "encoder": (encoder, {"linear", "gelu"}),
    "gpt2": (gpt2, {"linear"}),
    "lora": (with_lora, {"linear"}),
}


def outcome(model, inputs):
    output = model(inputs)
    output = getattr(output, "logits", output)
    trained = [param for param in model.parameters() if param.requires_grad]
    return output, flat(torch.autograd.grad(output.square().sum(), trained))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_uses_the_kernels_and_matches_float64(name):
    build, ops = MODELS[name]
    model, inputs = build()
    exact = copy.deepcopy(model.eval()).double()
    with ck.record_backends() as used:
        found = outcome(ck.nn.accelerate(model), inputs)
    expected = outcome(exact, inputs.double() if inputs.is_floating_point() else inputs)
    assert ops <= used.keys()
    assert max(map(relative_error, found, expected)) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "same"},
        {"padding": 1, "padding_mode": "circular"},
        {"padding": (1, 0)},
        {"padding": 1, "stride": (1, 2)},
        {"padding": 1, "stride": 2},
        {"padding": 1, "dilation": 2},
        {"padding": 1, "groups": 2},
        {"kernel_size": 1, "stride": 2},
        {"kernel_size": 1, "stride": 2, "padding": 1},
    ],
    ids=str,
)
def test_every_kind_of_convolution_keeps_its_result(options):
    layer = nn.Conv2d(64, 64, **{"kernel_size": 3} | options)
    inputs = torch.randn(2, 9, 64, 17, 15)[1].contiguous(memory_format=torch.channels_last)
    for given in (inputs[1:], inputs[0]):
        expected = outcome(ck.nn.accelerate(layer, False), given)
        assert max(map(relative_error, outcome(ck.nn.accelerate(layer), given), expected)) < 1e-5


def test_masks_causality_and_dropout_stay_with_torch(monkeypatch):
    class Attention(nn.Module):
        def forward(self, tokens, **options):
            return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens, **options)

    monkeypatch.setattr(transformer, "attention", lambda *_: "kernel")
    layer, tokens = ck.nn.accelerate(Attention()), torch.randn(4, 4, 64, 64)
    assert layer(tokens) == "kernel"
    for options in ({"is_causal": True}, {"dropout_p": 0.5}, {"attn_mask": torch.ones(64, 64)}):
        assert layer(tokens, **options).shape == tokens.shape


def test_the_model_its_copies_and_its_pickles_stay_as_they_were():
    model, inputs, calls = small(), images(), []
    before, attributes = pickle.dumps(model), [set(vars(layer)) for layer in model]
    ck.nn.accelerate(ck.nn.accelerate(model))
    assert len(pickle.dumps(model)) == len(before)
    assert [type(layer) for layer in model] == [type(layer) for layer in small()]
    assert not ck.nn.is_accelerated(copy.deepcopy(model))
    with model[0].register_forward_hook(lambda *_: calls.append(1)), ck.record_backends() as used:
        model(inputs)
    assert (calls, used) == ([1], {"conv3x3": "cpu", "linear": "cpu"})
    assert [set(vars(layer)) for layer in ck.nn.accelerate(model, False)] == attributes


def test_a_deleted_model_is_freed_at_once():
    gc.disable()
    try:
        layer = weakref.ref(ck.nn.accelerate(small())[0])
        assert layer() is None
    finally:
        gc.enable()


def test_no_way_of_changing_a_weight_leaves_a_stale_copy():
    model, inputs = ck.nn.accelerate(small()).requires_grad_(False).eval(), images()
    for change in (
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.neg_(),
        lambda weight: weight.numpy().fill(0.01),
        lambda weight: setattr(weight, "data", torch.randn_like(weight) / 20),
    ):
        model(inputs)
        for layer in (model[0], model[4]):
            change(layer.weight)
        assert relative_error(model(inputs), copy.deepcopy(model).double()(inputs.double())) < 1e-5


def test_a_copy_of_a_parametrized_layer_uses_its_own_weights():
    layer = ck.nn.accelerate(nn.Linear(256, 256, bias=False))
    twin = copy.deepcopy(nn.utils.parametrizations.weight_norm(layer))
    twin.parametrizations.weight.original0.data.zero_()
    assert not twin(torch.ones(64, 256)).any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints(reentrant):
    model, inputs = ck.nn.accelerate(small()), images().requires_grad_()
    (expected,) = torch.autograd.grad(model(inputs).square().sum(), inputs)
    output = torch.utils.checkpoint.checkpoint(model, inputs, use_reentrant=reentrant)
    output.square().sum().backward()
    assert torch.equal(inputs.grad, expected)


def test_the_fisher_and_kfac_see_plain_layers():
    model, batches = small(), [(images(), torch.arange(16))]
    model[4] = nn.Sequential(nn.Linear(32 * 64, 20, bias=False))

    def curvature():
        diagonal = ck.curvature.diagonal_fisher(model, batches, kind="empirical")
        factors = ck.curvature.kfac_factors(model, batches, kind="empirical")
        return flat([*diagonal.values(), *(part for pair in factors.values() for part in pair)])

    expected = curvature()
    ck.nn.accelerate(model)
    assert relative_error(curvature(), expected) < 1e-5


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracers_and_transforms_see_plain_layers():
    model, inputs = small().eval(), images()
    expected = model(inputs)
    ck.nn.accelerate(model)
    program = torch.export.export(model, (inputs,))
    assert "clkernels" not in program.graph_module.code
    with ck.record_backends() as used:
        for run in (
            program.module(),
            torch.compile(model, fullgraph=True, backend="aot_eager"),
            torch.jit.script(model),
            torch.jit.trace(model, inputs, check_trace=False),
            lambda given: torch.func.vmap(model)(given[None])[0],
            lambda given: torch.func.jvp(model, (given,), (given,))[0],
        ):
            assert relative_error(run(inputs), expected) < 1e-6
        with torch.autocast("cpu"):
            assert model(inputs).dtype is torch.bfloat16
    assert used == {}


def test_prefix_tuning_is_accelerated_and_leaves_the_layers_alone():
    model, inputs = vit()
    backbone, prefixes = ck.nn.PrefixViT(model), torch.randn(2, 4, 6, 192, requires_grad=True)

    def tuned(inputs, prefixes):
        features = backbone.to(inputs.dtype)(inputs, prefixes)
        return features, torch.autograd.grad(features[:, :9].square().sum(), prefixes)[0]

    with ck.record_backends() as used:
        found = tuned(inputs, prefixes)
    with ck.use_backend("reference"):
        expected = tuned(inputs.double(), prefixes.double())
    assert used.keys() == ATTENTION | {"linear", "gelu"}
    assert max(map(relative_error, found, expected)) < 1e-5
    assert not ck.nn.is_accelerated(model)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("activation", [None, nn.ReLU(), nn.Tanh()])
@pytest.mark.parametrize("adds", [False, True])
def test_scoring_folds_the_batch_norm_into_the_convolution(monkeypatch, stride, activation, adds):
    conv, norm = nn.Conv2d(35, 70, 3, stride, 1, bias=adds), nn.BatchNorm2d(70).eval()
    for vector in (*norm.parameters(), norm.running_mean, norm.running_var):
        vector.data.uniform_(0.5, 2)
    inputs = torch.randn(9, 35, 15, 16)
    residual = torch.randn_like(conv(inputs)) if adds else None
    expected = ck.nn.conv_norm_act(conv, norm, inputs, activation, residual)
    monkeypatch.setattr(nn.functional, "batch_norm", None)
    with torch.no_grad():
        found = ck.nn.conv_norm_act(ck.nn.accelerate(conv), norm, inputs, activation, residual)
    assert relative_error(found, expected) < 1e-5


def test_frozen_weights_are_cast_once_and_never_stale():
    model, inputs = small().eval().requires_grad_(False), images()
    casts = ck.nn.FrozenCasts(model, torch.bfloat16)

    def weight_casts():
        with torch.autocast("cpu"):
            expected = model(inputs)
            with casts, torch.profiler.profile(record_shapes=True) as profile:
                assert torch.equal(model(inputs), expected)
        copies = [event for event in profile.events() if event.name == "aten::_to_copy"]
        return sum(event.input_shapes[0] == [80, 2048] for event in copies)

    assert weight_casts() == 0
    with casts:
        assert model(inputs).dtype is torch.float32
    model[4].weight.mul_(2)
    assert weight_casts() == 1
