import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck
from tests.conftest import CPU, on_each
from tests.helpers import (
    DTYPES,
    LAYOUTS,
    assert_same_with_gradients,
    laid_out,
    relative_error,
    threads,
    wide,
)

cpu = on_each(["reference", *CPU])
kernel = on_each(CPU)
LAST = torch.channels_last
channels = st.sampled_from([1, 3, 16, 20, 33, 70])
layouts = st.sampled_from([*LAYOUTS, "last"])


def arranged(values, layout):
    return values.to(memory_format=LAST) if layout == "last" else laid_out(values, layout)


def problem(samples, inputs, outputs, height, width, layout=LAST):
    shapes = (samples, inputs, height, width), (outputs, inputs, 3, 3)
    pair = (torch.randn(shape).to(memory_format=layout) for shape in shapes)
    return [tensor.requires_grad_() for tensor in (*pair, torch.randn(outputs))]


def check(operands, stride):
    found, exact = ck.conv3x3(*operands, stride=stride), list(map(wide, operands))
    expected = F.conv2d(*exact, stride, 1)
    assert_same_with_gradients(found, expected, operands, exact, torch.randn(found.shape))
    return found


@given(
    sizes=st.tuples(st.integers(1, 4), channels, channels, st.integers(1, 19), st.integers(1, 19)),
    stride=st.integers(1, 2),
    dtype=st.sampled_from(DTYPES),
    layout=st.tuples(layouts, layouts),
    biased=st.booleans(),
)
def test_it_matches_float64(cpu, sizes, stride, dtype, layout, biased):
    images, weight, bias = (t.detach().to(dtype) for t in problem(*sizes, torch.contiguous_format))
    operands = [*map(arranged, (images, weight), layout), laid_out(bias, "strided")][: 2 + biased]
    found = ck.conv3x3(*(tensor.requires_grad_() for tensor in operands), stride=stride)
    exact = list(map(wide, operands))
    expected = F.conv2d(*exact, stride=stride, padding=1)
    assert found.dtype == dtype
    assert_same_with_gradients(found, expected, operands, exact, torch.randn(found.shape))


# Several blocks, chunks, panels and groups, with the filters kept and with them made on the way.
@pytest.mark.parametrize("sizes", [(7, 135, 70, 17, 22), (5, 200, 210, 21, 18), (9, 17, 5, 33, 35)])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("layout", [LAST, torch.contiguous_format])
def test_many_blocks_give_the_same_bits_on_any_number_of_threads(kernel, sizes, stride, layout):
    operands, results = problem(*sizes, layout), []
    assert check(operands, stride).is_contiguous(memory_format=layout)
    for count in (1, 2, 7):
        with threads(count):
            output = ck.conv3x3(*operands, stride=stride)
            results.append([output, *torch.autograd.grad(output, operands[:2], output)])
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def test_a_thousand_channels_of_positive_inputs_stay_accurate(kernel):
    images, weight, _ = problem(2, 1000, 40, 7, 7)
    check([images.detach().add(3).requires_grad_(), weight, torch.zeros(40, requires_grad=True)], 1)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_sample_does_not_depend_on_its_batch_even_if_another_is_nan(kernel, stride):
    images, weight, bias = (tensor.detach() for tensor in problem(30, 20, 20, 9, 10))
    images[3] = images[5] = torch.nan
    alone = ck.conv3x3(images[4], weight, bias, stride=stride)
    assert torch.equal(ck.conv3x3(images, weight, bias, stride=stride)[4], alone)


@given(
    sizes=st.tuples(*[st.integers(1, 3)] * 5),
    layout=st.tuples(*[st.sampled_from(["contiguous", "last"])] * 2),
)
def test_the_memory_format_is_torchs(kernel, sizes, layout):
    operands = list(map(arranged, problem(*sizes, torch.contiguous_format), layout))
    found, expected = ck.conv3x3(*operands), F.conv2d(*operands, padding=1)
    assert found.is_contiguous() == expected.is_contiguous()


def test_the_shape_alone_decides_between_the_kernel_and_torch():
    for sizes, expected in (((8, 32, 32, 16, 16), ["cpu"] * 2), ((1, 256, 256, 2, 2), [])):
        with ck.record_backends() as used:
            check(problem(*sizes), 1)
        assert list(used.values()) == expected


def test_a_frozen_weight_keeps_no_activation_and_an_empty_batch_works(kernel):
    images, weight, _ = problem(2, 4, 5, 6, 6)
    output = ck.conv3x3(images, weight.detach())
    assert output.grad_fn.saved_tensors[0] is None
    assert ck.conv3x3(images[:0], weight).shape == (0, 5, 6, 6)


def test_second_derivatives_and_jacobians():
    def penalty(convolve, images, weight, bias):
        output = convolve(images, weight, bias).tanh()
        upstream = torch.stack([output, 2 * output]).detach()
        rows = torch.autograd.grad(output, images, upstream, True, is_grads_batched=True)
        (grad,) = torch.autograd.grad(output.sum(), images, create_graph=True)
        return *rows, *torch.autograd.grad(grad.square().sum(), [images, weight, bias])

    operands = [tensor.detach().div(8).requires_grad_() for tensor in problem(4, 32, 32, 12, 12)]
    with ck.record_backends() as used:
        found = penalty(ck.conv3x3, *operands)
    expected = penalty(lambda *given: F.conv2d(*given, padding=1), *map(wide, operands))
    assert used["conv3x3"] == "cpu"
    assert max(map(relative_error, found, expected)) < 1e-5


def test_autocast_is_torchs(kernel):
    operands = problem(8, 32, 32, 16, 16)
    with torch.autocast("cpu"):
        assert torch.equal(ck.conv3x3(*operands), F.conv2d(*operands, padding=1))


@pytest.mark.parametrize(("stride", "layout"), [(1, LAST), (2, torch.contiguous_format)])
def test_opcheck(stride, layout):
    with ck.use_backend("cpu"):
        arguments = *problem(2, 3, 5, 6, 7, layout), stride
        torch.library.opcheck(torch.ops.clkernels.conv3x3.default, arguments)


def test_it_compiles_whole_for_two_batch_sizes():
    compiled = torch.compile(ck.conv3x3, fullgraph=True, backend="aot_eager")
    for samples in (32, 7):
        operands = problem(samples, 32, 32, 8, 8)
        with ck.record_backends() as used:
            found, exact = compiled(*operands), list(map(wide, operands))
            assert_same_with_gradients(found, F.conv2d(*exact, padding=1), operands, exact)
        assert used == {"conv3x3": "cpu", "conv3x3_backward": "cpu"}


@pytest.mark.parametrize("side", [2, 32])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(32, 32, 5, 5)}, "weight has shape"),
        ({"weight": torch.ones(32, 31, 3, 3)}, r"input has shape .*inputs=31"),
        ({"weight": torch.ones(32, 32, 3, 3).double()}, "weight is torch.float64"),
        ({"weight": torch.ones(32, 32, 3, 3, device="meta")}, "weight.* is on meta"),
        ({"input": torch.ones(4, 4)}, "input has shape"),
        ({"bias": torch.ones(31)}, "bias has shape"),
        ({"stride": 3}, "stride must be 1 or 2"),
    ],
)
def test_bad_input_is_named(side, change, message):
    arguments = {"input": torch.ones(4, 32, side, side), "weight": torch.ones(32, 32, 3, 3)}
    with pytest.raises((ValueError, TypeError), match=message):
        ck.conv3x3(**arguments | change)
