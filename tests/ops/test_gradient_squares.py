import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck
from tests.helpers import DTYPES, LAYOUTS, laid_out, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
layouts = st.tuples(*[st.sampled_from([*LAYOUTS, "channels_last"])] * 3)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


def arranged(tensor, layout):
    if layout == "channels_last" and tensor.dim() == 4:
        return tensor.contiguous(memory_format=torch.channels_last)
    return laid_out(tensor, layout)


def check(device, weight_shape, input_shape, dtype=torch.float32, layout=("",) * 3, **options):
    """Compares with autograd in float64, one sample at a time."""
    layer = F.linear if len(weight_shape) == 2 else F.conv2d
    weight = torch.zeros(weight_shape, dtype=torch.float64, requires_grad=True)
    inputs, total = torch.randn(input_shape).to(dtype), torch.rand(weight_shape)
    grads = torch.randn(layer(inputs.double(), weight, **options).shape).to(dtype)
    expected = total.double()
    for sample, grad in zip(inputs.double(), grads.double(), strict=True):
        expected += torch.autograd.grad(layer(sample, weight, **options), weight, grad)[0].square()
    tensors = list(map(arranged, (t.to(device) for t in (total, inputs, grads)), layout))
    ck.accumulate_gradient_squares_(*tensors, **options)
    assert relative_error(tensors[0], expected) < 2e-6


@given(
    samples=st.integers(0, 3),
    channels=pairs(1, 19),
    kernel=pairs(1, 3),
    spare=pairs(0, 5),
    stride=pairs(1, 3),
    padding=pairs(0, 3),
    dilation=pairs(1, 2),
    dtype=st.sampled_from(DTYPES),
    layout=layouts,
)
def test_any_convolution(
    row_device, samples, channels, kernel, spare, stride, padding, dilation, dtype, layout
):
    sides = [
        max(1, step * (taps - 1) + 1 - 2 * pad + more)
        for taps, more, pad, step in zip(kernel, spare, padding, dilation, strict=True)
    ]
    shapes = (*channels, *kernel), (samples, channels[1], *sides)
    check(row_device, *shapes, dtype, layout, stride=stride, padding=padding, dilation=dilation)


@given(
    samples=st.integers(0, 3),
    widths=pairs(0, 70),
    tokens=st.lists(st.integers(0, 5), max_size=2),
    dtype=st.sampled_from(DTYPES),
    layout=layouts,
)
def test_any_linear_layer(row_device, samples, widths, tokens, dtype, layout):
    check(row_device, widths, (samples, *tokens, widths[1]), dtype, layout)


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_padding_by_name_with_an_even_kernel(row_device, padding):
    check(row_device, (3, 2, 2, 4), (2, 2, 5, 6), padding=padding)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_several_tiles(row_device, layout):
    check(row_device, (100, 17, 3, 3), (2, 17, 9, 9), layout=[layout] * 3, padding=1)


@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_few_tiles_and_many_positions(row_device, channels, dtype):
    shapes = (8, channels, 3, 3), (2, channels, 15, 14)
    check(row_device, *shapes, dtype, ["channels_last"] * 3, padding=1)


def test_several_groups_of_samples(row_device):
    check(row_device, (5, 7), (5, 400, 7))


def test_a_layer_with_enough_tiles_to_keep_its_samples_together(row_device):
    check(row_device, (1, 16400), (2, 2, 16400))


def test_the_threads_do_not_change_the_result():
    inputs, grads = torch.randn(9, 50, 12, 12), torch.randn(9, 130, 12, 12)
    totals, threads = torch.zeros(2, 130, 50, 3, 3), torch.get_num_threads()
    try:
        for total, count in zip(totals, (1, 3), strict=True):
            torch.set_num_threads(count)
            ck.accumulate_gradient_squares_(total, inputs, grads, padding=1)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*totals)


@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 5)])
def test_autocast_and_float64_keep_their_precision(shape):
    with torch.autocast("cpu"):
        check("cpu", (4, 5), shape)
        check("cpu", (4, 5), shape, torch.float64)


def test_opcheck_and_compile(fused_row_device):
    inputs, grads = torch.randn(2, 2, 3, 4, 4, device=fused_row_device)
    eager, compiled = (torch.zeros(3, 3, 3, 3, device=fused_row_device) for _ in range(2))
    arguments = eager.clone(), inputs.clone(), grads.clone(), [1, 1], [1] * 4, [1, 1]
    torch.library.opcheck(torch.ops.clkernels.accumulate_gradient_squares_.default, arguments)
    function = torch.compile(ck.accumulate_gradient_squares_, fullgraph=True, backend="aot_eager")
    function(compiled, inputs, grads, padding="same")
    ck.accumulate_gradient_squares_(eager, inputs, grads, padding=1)
    assert torch.equal(compiled, eager)
    assert eager._version > 0


IMAGES = torch.ones(2, 3, 4, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"total": torch.zeros(3, 3, 1)}, "total has shape"),
        ({"total": torch.zeros(3, 3, 1, 1).half()}, "use float32"),
        ({"total": torch.zeros(3, 3, 5, 5)}, "smaller than the kernel"),
        ({"total": torch.zeros(1).expand(3, 3, 1, 1)}, "overlap"),
        ({"total": torch.zeros(4, 3)}, "inputs has shape"),
        ({"total": torch.zeros(5, 4)}, "grad_output has shape"),
        ({"total": torch.zeros(4, 4), "stride": 2}, "no stride"),
        ({"inputs": IMAGES[:, :2]}, "inputs has shape"),
        ({"inputs": IMAGES.long()}, "inputs is torch.int64"),
        ({"inputs": IMAGES.to("meta")}, "inputs.* is on meta"),
        ({"inputs": None}, "inputs must be a tensor"),
        ({"grad_output": IMAGES[:1]}, "grad_output has shape"),
        ({"stride": 2}, "grad_output has shape"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"stride": 2, "padding": "same"}, "needs stride 1"),
        ({"padding": -1}, "padding must be at least 0"),
        ({"padding": "full"}, "padding must be one or two integers"),
        ({"dilation": (1, 1, 1)}, "dilation must be one or two integers"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(change, message):
    arguments = {"total": torch.zeros(3, 3, 1, 1), "inputs": IMAGES, "grad_output": IMAGES} | change
    with pytest.raises((ValueError, TypeError), match=message):
        ck.accumulate_gradient_squares_(**arguments)
    assert not arguments["total"].any()
