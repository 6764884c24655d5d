import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck
from tests.helpers import DTYPES, LAYOUTS, flat, laid_out, relative_error, shapes


def check(totals, values):
    before = flat(totals)
    ck.accumulate_squares_(totals, values)
    expected = flat([rows.double().square().sum(0) for rows in values])
    assert relative_error(flat(totals), before + expected) < 1e-6


@given(
    sizes=st.lists(shapes, min_size=1, max_size=3),
    rows=st.integers(0, 20),
    dtype=st.sampled_from(DTYPES),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 2),
)
def test_any_shapes_dtypes_and_strides(device, sizes, rows, dtype, layouts):
    totals = [laid_out(torch.rand(size).to(device), layouts[0]) for size in sizes]
    check(totals, [laid_out(torch.randn(rows, *s).to(device, dtype), layouts[1]) for s in sizes])


@pytest.mark.parametrize("dtype", DTYPES)
def test_several_chunks_and_squares_past_the_range_of_fp16(device, dtype):
    sizes = [4096, 9001, 9004, 9008]
    values = [(300 * torch.randn(9, size)).to(device, dtype) for size in sizes]
    check([torch.zeros(size, device=device) for size in sizes], values)


def test_opcheck_and_compile(fused_device):
    total, rows = torch.zeros(5, device=fused_device), torch.randn(3, 5, device=fused_device)
    torch.library.opcheck(torch.ops.clkernels.accumulate_squares_.default, ([total], [rows]))
    torch.compile(ck.accumulate_squares_, fullgraph=True, backend="aot_eager")([total], [rows])
    assert relative_error(total, rows.square().sum(0)) < 1e-6
    assert total._version > 0


@pytest.mark.parametrize(
    ("totals", "values", "message"),
    [
        ([torch.zeros(3)], [torch.ones(3)], r"values\[0\] has shape"),
        ([torch.zeros(())], [torch.ones(())], r"values\[0\] has shape"),
        ([torch.zeros(3), torch.zeros(3)], [torch.ones(2, 3), torch.ones(1, 3)], r"values\[1\]"),
        ([torch.zeros(3).half()], [torch.ones(2, 3)], "use float32"),
        ([torch.zeros(3)] * 2, [torch.ones(2, 3)] * 2, "shares memory"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(totals, values, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ck.accumulate_squares_(totals, values)
    assert not flat(totals).any()
