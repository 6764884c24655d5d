import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import clkernels as ck
from cltrain import models
from tests import stand_in
from tests.helpers import flat, relative_error

SIZES = [5, 3, 4]


class Shifted(nn.BatchNorm2d):
    """A layer with a `forward` of its own, as timm's `BatchNormAct2d` has."""

    def forward(self, inputs, shift=1.0):
        return super().forward(inputs) + shift


class Residual(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)
        self.activation = activation

    def forward(self, inputs):
        return ck.nn.batch_norm_act(self.norm, self.convolution(inputs), self.activation, inputs)


def around(*layers):
    head = nn.Flatten(), nn.Linear(4 * 6 * 6, 5)
    return nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), *layers, *head)


MODELS = {
    "in-place ReLU": lambda: around(nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
    "plain average": lambda: around(nn.BatchNorm2d(4, momentum=None, affine=False)),
    "frozen layer": lambda: around(nn.BatchNorm2d(4).eval(), nn.Tanh(), nn.BatchNorm2d(4)),
    "untracked": lambda: around(nn.BatchNorm2d(4, track_running_stats=False)).eval(),
    "subclass": lambda: around(Shifted(4), nn.SyncBatchNorm(4)),
    "1d": lambda: around(nn.Flatten(), nn.BatchNorm1d(144)),
    "3d": lambda: around(nn.Unflatten(1, (2, 2)), nn.BatchNorm3d(2)),
    "residual": lambda: around(Residual(nn.ReLU()), Residual(torch.tanh), Residual(None)),
    "convnet": lambda: models.build("convnet", (3, 8, 8), 5),
    "slim-resnet18": lambda: models.build("slim-resnet18", (3, 8, 8), 5),
}


def outcome(model, logits):
    grads = torch.autograd.grad(logits.sin().sum(), list(model.parameters()))
    return logits, flat(grads), *model.buffers()


def in_float64(model, inputs, sizes=SIZES):
    """In float64 nothing is fused, so torch's own layers give the expected results."""
    model = copy.deepcopy(model).double()
    with ck.record_backends() as used:
        logits = torch.cat([model(batch) for batch in inputs.double().split(sizes)])
    assert not used
    return model, logits


def assert_same(found, expected, tolerance=1e-4):
    for ours, exact in zip(found, expected, strict=True):
        assert relative_error(ours, exact) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", MODELS)
def test_one_pass_equals_separate_passes(name, dtype):
    model, inputs = MODELS[name]().to(dtype), torch.randn(12, 3, 8, 8, dtype=dtype)
    expected = outcome(*in_float64(model, inputs))
    attributes = [set(vars(module)) for module in model.modules()]
    with ck.record_backends() as used, ck.nn.batch_segments(model, SIZES):
        logits = model(inputs)
    assert_same(outcome(model, logits), expected)
    assert bool(used) == (dtype is torch.float32 and name != "subclass")
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_a_single_batch_is_fused_in_training_only():
    model, inputs = MODELS["residual"](), torch.randn(12, 3, 8, 8)
    for training in (True, False):
        expected = outcome(*in_float64(model.train(training), inputs, [12]))
        with ck.record_backends() as used:
            assert_same(outcome(model, model(inputs)), expected)
        assert bool(used) == training


def test_hooks_still_run_and_see_what_they_saw():
    block, inputs = Residual(nn.ReLU()), torch.randn(12, 4, 3, 3)
    seen = []
    with ck.nn.batch_segments(block, SIZES):
        expected = block(inputs)
        block.activation.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        assert_same([block(inputs), seen[0].relu()], [expected] * 2, 1e-6)
        block.norm.register_forward_hook(lambda *call: seen.append(call[2]))
        assert_same([block(inputs), seen[1] + inputs], [expected, seen[0]], 1e-6)
    assert seen[0].min() < 0


def test_blocks_nest_and_restore_a_replaced_forward_after_an_error():
    norm, batches = nn.BatchNorm1d(2), []
    norm.forward = replaced = lambda inputs: batches.append(len(inputs)) or inputs
    with ck.nn.batch_segments(norm, [2, 4]):
        with pytest.raises(ValueError, match="5 samples"), ck.nn.batch_segments(norm, [2, 3]):
            norm(torch.ones(6, 2))
        norm(torch.ones(6, 2))
    assert (batches, norm.forward) == ([2, 4], replaced)


def test_a_pending_backward_of_torchs_layer_survives_the_running_update():
    norm, inputs = nn.BatchNorm1d(2), torch.randn(12, 2, requires_grad=True)
    earlier = norm(inputs)
    for backend in ("cpu", "reference"):
        with ck.use_backend(backend), ck.nn.batch_segments(norm, SIZES):
            norm(inputs)
    earlier.sum().backward()
    assert norm.num_batches_tracked == 7


def test_second_derivatives_forward_mode_and_torch_func():
    model, inputs = MODELS["residual"](), torch.randn(12, 3, 8, 8)
    torch.func.replace_all_batch_norm_modules_(model)  # torch.func forbids the running update
    wide, tangent = in_float64(model, inputs)[0], torch.randn_like(inputs)

    def derivatives(function, params, inputs):
        grads = torch.autograd.grad(function(inputs), params, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in grads), params)
        with forward_ad.dual_level():
            dual = function(forward_ad.make_dual(inputs, tangent.to(inputs)))
            along = forward_ad.unpack_dual(dual).tangent
        return flat(second), along, torch.func.grad(function)(inputs)

    def separately(inputs):
        return torch.cat([wide(batch) for batch in inputs.split(SIZES)]).sin().sum()

    with ck.nn.batch_segments(model, SIZES):
        found = derivatives(lambda x: model(x).sin().sum(), list(model.parameters()), inputs)
    assert_same(found, derivatives(separately, list(wide.parameters()), inputs.double()))


def test_a_compiled_model_follows_the_sizes_and_is_not_compiled_again():
    model, inputs = (
        around(nn.BatchNorm2d(4), nn.Tanh(), Residual(nn.ReLU())),
        torch.randn(12, 3, 8, 8),
    )
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(inputs)
    for sizes, stance in ((SIZES, "default"), ([6, 6], "default"), (SIZES, "fail_on_recompile")):
        expected = outcome(*in_float64(model, inputs, sizes))
        with torch.compiler.set_stance(stance), ck.nn.batch_segments(model, sizes):
            assert_same(outcome(model, compiled(inputs)), expected)
    expected = outcome(*in_float64(model, inputs, [12]))
    assert_same(outcome(model, compiled(inputs)), expected)


def test_autocast_and_checkpointing():
    model, inputs = MODELS["residual"](), torch.randn(12, 3, 8, 8)
    expected = outcome(*in_float64(model, inputs))[:2]
    with ck.nn.batch_segments(model, SIZES):
        logits = torch.utils.checkpoint.checkpoint(model, inputs, use_reentrant=False)
        assert_same(outcome(model, logits)[:2], expected)
        with torch.autocast("cpu"):
            logits = model(inputs)
    assert logits.dtype is torch.bfloat16
    assert relative_error(logits, expected[0]) < 2e-2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_gives_the_right_gradient_within_the_block_and_raises_after_it(
    name, reentrant
):
    model, inputs = MODELS[name](), torch.randn(12, 3, 8, 8, requires_grad=True)

    def gradient(run, *, within):
        with ck.nn.batch_segments(model, SIZES):
            loss = run(inputs).square().sum()
            if within:
                loss.backward()
        if not within:
            loss.backward()
        found, inputs.grad = inputs.grad, None
        return found

    def checkpointed(inputs):
        return torch.utils.checkpoint.checkpoint(model, inputs, use_reentrant=reentrant)

    assert relative_error(gradient(checkpointed, within=True), gradient(model, within=False)) < 1e-5
    with pytest.raises(RuntimeError, match="heckpoint"):
        gradient(checkpointed, within=False)


def test_on_a_gpu_each_direction_is_two_launches_and_never_waits():
    with stand_in.gpu() as device:
        norm = nn.BatchNorm2d(4, momentum=None).to("cuda")
        inputs, residual = (torch.randn(12, 4, 3, 3).to("cuda").requires_grad_() for _ in range(2))
        with device.counting() as counts, ck.nn.batch_segments(norm, SIZES):
            output = ck.nn.batch_norm_act(norm, inputs, nn.ReLU(), residual)
            torch.autograd.grad(output, [inputs, residual, *norm.parameters()], residual)
    assert (counts.launches, counts.waits) == (4, [])


@pytest.mark.parametrize(
    ("model", "sizes", "message"),
    [
        (None, [4], "must be an nn.Module"),
        (nn.BatchNorm1d(2), 4, "list of integers"),
        (nn.BatchNorm1d(2), [2.0, 2], "list of integers"),
        (nn.BatchNorm1d(2), [], "one or more positive"),
        (nn.BatchNorm1d(2), [4, 0], "one or more positive"),
        (nn.BatchNorm1d(2), [2, 3], "first dimension must be the 5 samples"),
        (nn.BatchNorm1d(2), [3, 1], "fewer than two values"),
        (nn.BatchNorm1d(3), [2, 2], "weight has shape"),
        (nn.BatchNorm2d(2), [2, 2], "expected 4D input"),
    ],
)
def test_bad_input_is_named(model, sizes, message):
    with pytest.raises((TypeError, ValueError), match=message), ck.nn.batch_segments(model, sizes):
        model(torch.randn(4, 2))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_layers_that_cannot_take_segments_are_refused():
    scripted, shifted = torch.jit.script(nn.BatchNorm1d(2)), Shifted(2)
    with pytest.raises(TypeError, match="TorchScript"), ck.nn.batch_segments(scripted, [2]):
        pass
    with pytest.raises(TypeError, match="further arguments"), ck.nn.batch_segments(shifted, [2]):
        shifted(torch.ones(2, 2, 1, 1), 3.0)
