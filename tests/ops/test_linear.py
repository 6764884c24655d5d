import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck
from clkernels.ops.linear import product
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
sizes = st.sampled_from([0, 1, 2, 7, 16, 25, 49, 67, 130])


def problem(rows, depth, columns, dtype=torch.float32):
    shapes = (rows, depth), (columns, depth), (columns,)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@given(
    leading=st.lists(st.sampled_from([0, 1, 5, 11]), max_size=2),
    depth=sizes,
    columns=sizes,
    dtype=st.sampled_from([*DTYPES, torch.float64]),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
    biased=st.booleans(),
)
def test_it_matches_float64(cpu, leading, depth, columns, dtype, layouts, biased):
    shapes = [(*leading, depth), (columns, depth), (columns,)][: 2 + biased]
    values = (torch.randn(shape).to(dtype) for shape in shapes)
    operands = [tensor.requires_grad_() for tensor in map(laid_out, values, layouts)]
    found, exact = ck.linear(*operands), list(map(wide, operands))
    assert found.dtype == dtype
    assert_same_with_gradients(found, F.linear(*exact), operands, exact)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
@pytest.mark.parametrize("shape", [(101, 1601, 433), (1601, 53, 101), (5, 801, 700)])
def test_many_blocks_give_the_same_bits_on_any_number_of_threads(kernel, shape, dtype, tolerance):
    operands, results = problem(*shape, dtype), []
    upstream = torch.randn(shape[0], shape[2], dtype=dtype)

    def outcome(function, operands):
        output = function(*operands)
        return output, *torch.autograd.grad(output, operands[:2], upstream.to(output))

    for count in (1, 2, 3):
        with threads(count):
            results.append(outcome(ck.linear, operands))
    expected = outcome(F.linear, list(map(wide, operands)))
    assert max(map(relative_error, results[0], expected)) < tolerance
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])
    assert torch.equal(ck.linear(operands[0][3], *operands[1:]), results[0][0][3])


def test_the_product_adds_into_a_part_of_a_matrix(kernel, slow_blas):
    left, right, total = torch.randn(900, 70).T, torch.randn(900, 83), torch.randn(80, 100)
    expected, part = total.double(), total[5:75, 9:92]
    expected[5:75, 9:92] -= 0.5 * left.double() @ right.double()
    with ck.record_backends() as used:
        product(left, right, part, part, -0.5)
    assert used == {"linear": "cpu"}
    assert relative_error(total, expected) < 1e-6


def test_the_processor_and_the_shape_decide_between_the_kernel_and_torch(slow_blas):
    for shape, is_slow, expected in (
        ((200, 200, 200), True, {"linear": "cpu"}),
        ((1, 2000, 2000), True, {}),
        ((200, 200, 200), False, {}),
    ):
        slow_blas.return_value, operands = is_slow, problem(*shape)
        with ck.record_backends() as used:
            found, exact = ck.linear(*operands), list(map(wide, operands))
            assert_same_with_gradients(found, F.linear(*exact), operands, exact)
        assert used == expected


def test_a_frozen_weight_keeps_no_activation(kernel):
    inputs, weight, _ = problem(3, 4, 5)
    output = ck.linear(inputs, weight.detach())
    assert output.grad_fn.saved_tensors[0] is None


def test_gradcheck(kernel):
    operands = problem(3, 4, 5, torch.float64)
    assert torch.autograd.gradcheck(ck.linear, operands, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(ck.linear, operands)


def test_autocast_is_torchs(kernel):
    operands = problem(200, 200, 200)
    with torch.autocast("cpu"):
        assert torch.equal(ck.linear(*operands), F.linear(*operands))


def test_opcheck():
    with ck.use_backend("cpu"):
        torch.library.opcheck(torch.ops.clkernels.linear.default, problem(3, 4, 5))


def test_it_compiles_whole_for_two_batch_sizes(slow_blas):
    compiled = torch.compile(ck.linear, fullgraph=True, backend="aot_eager")
    for rows in (64, 47):
        operands = problem(rows, 300, 200)
        with ck.record_backends() as used:
            found, exact = compiled(*operands), list(map(wide, operands))
        with ck.record_backends() as used_backward:
            assert_same_with_gradients(found, F.linear(*exact), operands, exact)
        assert used == used_backward == {"linear": "cpu"}


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(100)}, "weight has shape"),
        ({"weight": torch.ones(90, 99)}, r"input has shape .*inputs=99"),
        ({"weight": torch.ones(90, 100).double()}, "weight is torch.float64"),
        ({"weight": torch.ones(90, 100, device="meta")}, "weight.* is on meta"),
        ({"bias": torch.ones(1)}, "bias has shape"),
    ],
)
def test_bad_input_is_named(slow_blas, rows, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ck.linear(**{"input": torch.ones(rows, 100), "weight": torch.ones(90, 100)} | change)
