import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from clkernels.ops.batch_norm import segment_batch_norm
from tests.helpers import DTYPES, LAYOUTS, assert_same_with_gradients, laid_out, relative_error


def arranged(tensor, layout):
    if layout == "channels_last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return laid_out(tensor, layout)


def layer_of(channels, dtype=torch.float32, **options):
    """A float64 layer with numbers that the dtype holds exactly."""
    layer = nn.BatchNorm1d(channels, **options)
    for name, tensor in layer.state_dict().items():
        tensor.copy_(3 if name == "num_batches_tracked" else torch.rand(channels) + 0.5)
    return layer.to(dtype).double()


def tensors_of(layer, device, dtype=torch.float32):
    """Copies of the layer's tensors, in the op's order."""
    vectors = [layer.weight, layer.bias, layer.running_mean, layer.running_var]
    copies = [v if v is None else v.detach().to(device, dtype, copy=True) for v in vectors]
    for copy in copies[: 2 * layer.affine]:
        copy.requires_grad_()
    batches = layer.num_batches_tracked
    return [*copies, None if batches is None else batches.to(device, copy=True)]


def separate_passes(layer, inputs, sizes, residual, relu):
    flat = inputs.reshape(*inputs.shape[:2], -1)
    output = torch.cat([layer(segment) for segment in flat.split(sizes)]).view(inputs.shape)
    output = output if residual is None else output + residual
    return output.relu() if relu else output


def check(device, sizes, shape, dtypes, layouts, adds=True, relu=True, **options):
    layer = layer_of(shape[0], dtypes[1], **options)
    tensors = tensors_of(layer, device, dtypes[1])
    # Each segment has another mean, so that statistics of the wrong samples would show.
    means = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    values = torch.randn(3, sum(sizes), *shape) + means.view(-1, *[1] * len(shape))
    inputs, residual, upstream = map(arranged, values.to(device, dtypes[0]), layouts)
    given = [inputs.requires_grad_(), residual.requires_grad_()][: 1 + adds]
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in given]
    residual, exact_residual = (residual, exact[1]) if adds else (None, None)
    found = segment_batch_norm(
        inputs, sizes, *tensors, residual=residual, relu=relu, momentum=layer.momentum
    )
    expected = separate_passes(layer, exact[0], sizes, exact_residual, relu)
    assert found.dtype == inputs.dtype
    trained = [*given, *tensors[: 2 * layer.affine]], [*exact, *layer.parameters()]
    assert_same_with_gradients(found, expected, *trained, upstream)
    for kept, wanted in zip(tensors[2:], layer.buffers(), strict=False):
        assert relative_error(kept, wanted) < max(1e-6, torch.finfo(dtypes[1]).eps)
    return found


@given(
    sizes=st.lists(st.integers(4, 7), min_size=1, max_size=3),
    channels=st.integers(1, 37),
    sides=st.lists(st.integers(1, 5), max_size=3),
    dtype=st.sampled_from(DTYPES),
    narrow_layer=st.booleans(),
    layouts=st.tuples(*[st.sampled_from([*LAYOUTS, "channels_last", "channels_last"])] * 3),
    switches=st.tuples(*[st.booleans()] * 4),
    momentum=st.sampled_from([0.1, None, 1.0]),
)
def test_it_equals_separate_passes(
    row_device, sizes, channels, sides, dtype, narrow_layer, layouts, switches, momentum
):
    adds, relu, affine, tracks = switches
    dtypes = dtype, dtype if narrow_layer else torch.float32
    options = {"affine": affine, "track_running_stats": tracks, "momentum": momentum}
    check(row_device, sizes, (channels, *sides), dtypes, layouts, adds, relu, **options)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_segments_of_several_pieces_and_of_one_sample(row_device, layout, adds):
    dtypes, layouts = [torch.float32] * 2, [layout] * 3
    found = check(row_device, [7, 1, 3], (20, 17, 15), dtypes, layouts, adds, momentum=None)
    assert found.is_contiguous() == (layout == "contiguous")


@pytest.mark.parametrize("segments", [4, 5])
def test_many_segments(row_device, segments):
    sizes, dtypes = [3, 1, 16, 2, 5][:segments], [torch.float32] * 2
    check(row_device, sizes, (8, 2, 3), dtypes, ["channels_last"] * 3, False, momentum=None)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_large_mean_and_a_constant_channel_lose_no_variance(row_device, layout):
    values = torch.randn(6, 3, 400) + 3000
    values[:, 1], values[0, 2, 0] = 77.7, 0
    inputs, kept = arranged(values.to(row_device), layout), torch.ones(2, 3, device=row_device)
    found = segment_batch_norm(inputs, [6], None, None, *kept, momentum=1.0)
    expected = values.double().var((0, 2))
    assert torch.allclose(kept[1].cpu().double(), expected, rtol=1e-4, atol=1e-9)
    assert found[:, 1].abs().max() < 1e-2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_stays_in_its_channel_and_segment(row_device):
    inputs = torch.randn(6, 3, device=row_device)
    inputs[4, 1] = torch.nan
    expected = torch.zeros(6, 3, dtype=torch.bool)
    expected[3:, 1] = True
    assert torch.equal(segment_batch_norm(inputs, [3, 3], relu=True).isnan().cpu(), expected)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_the_threads_do_not_change_the_result(layout):
    inputs = arranged(torch.randn(24, 20, 24, 24), layout).requires_grad_()
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            output = segment_batch_norm(inputs, [16, 8], relu=True)
            results.append(torch.stack([output, *torch.autograd.grad(output, inputs, inputs)]))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


@pytest.mark.parametrize(("adds", "relu"), [(False, True), (True, True), (True, False)])
def test_first_second_and_batched_derivatives(adds, relu):
    shapes = [(7, 2, 2), (2,), (2,), (7, 2, 2)][: 3 + adds]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def function(inputs, weight, bias, residual=None):
        return segment_batch_norm(inputs, [4, 3], weight, bias, residual=residual, relu=relu)

    assert torch.autograd.gradcheck(function, tensors, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)
    upstream = torch.randn(shapes[0], dtype=torch.float64)
    plain, differentiable = (
        torch.autograd.grad(function(*tensors), tensors, upstream, create_graph=again)
        for again in (False, True)
    )
    torch.testing.assert_close(differentiable, plain)


def test_opcheck_and_compile(fused_row_device):
    layer = layer_of(3)
    inputs, residual = (
        arranged(torch.randn(5, 3, 2, 2, device=fused_row_device), "channels_last").requires_grad_()
        for _ in range(2)
    )
    tensors, ops = tensors_of(layer, fused_row_device), torch.ops.clkernels
    arguments = inputs, residual, *tensors, [3, 2], True, None, 1e-5
    torch.library.opcheck(ops.segment_batch_norm.default, arguments)
    output, statistics = (t.detach() for t in ops.segment_batch_norm(*arguments))
    saved = residual.detach(), inputs.detach(), output, statistics, None, None, [3, 2], True
    torch.library.opcheck(ops.segment_batch_norm_backward.default, saved)
    results = []
    compiled = torch.compile(segment_batch_norm, fullgraph=True, backend="aot_eager")
    for function in (segment_batch_norm, compiled):
        tensors = tensors_of(layer, fused_row_device)
        output = function(inputs, [3, 2], *tensors, residual=residual, relu=True, momentum=None)
        grads = torch.autograd.grad(output, [inputs, residual, *tensors[:2]], residual)
        results.append([output, *grads, *tensors[2:]])
    torch.testing.assert_close(*results, rtol=0, atol=0)


SHARED = torch.zeros(3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": torch.ones(4)}, "inputs has shape"),
        ({"inputs": torch.ones(4, 3).long()}, "inputs is torch.int64"),
        ({"sizes": [2, 3]}, "add up to the batch size, 4"),
        ({"sizes": []}, "add up to the batch size"),
        ({"sizes": [3, 1]}, "fewer than two values"),
        ({"sizes": [6, -2]}, "fewer than two values"),
        ({"weight": torch.ones(4)}, "weight has shape"),
        ({"bias": torch.ones(3, device="meta")}, "bias.* is on meta"),
        ({"residual": torch.ones(1, 3)}, "residual has shape"),
        ({"residual": torch.ones(4, 3).half()}, "residual is torch.float16"),
        ({"running_var": None}, "given together"),
        ({"running_var": torch.ones(1).expand(3)}, "overlap"),
        ({"running_mean": SHARED, "weight": SHARED}, "shares memory"),
        ({"num_batches_tracked": torch.zeros(())}, "num_batches_tracked is torch.float32"),
        ({"num_batches_tracked": torch.zeros(2).long()}, "num_batches_tracked has shape"),
        ({"momentum": None}, "need num_batches_tracked"),
        ({"momentum": torch.nan}, "momentum must be finite"),
        ({"eps": -1.0}, "eps must be"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(change, message):
    running = {"running_mean": torch.zeros(3), "running_var": torch.ones(3)}
    arguments = {"inputs": torch.ones(4, 3), "sizes": [2, 2]} | running | change
    with pytest.raises((ValueError, TypeError), match=message):
        segment_batch_norm(**arguments)
    assert not arguments["running_mean"].any()
