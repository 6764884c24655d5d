import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck
from tests.helpers import DTYPES, LAYOUTS, MANY, flat, laid_out, relative_error, shapes, wide


def lists(sizes, device="cpu", dtypes=(None,) * 4, layouts=("",) * 4):
    """Gradients, parameters, anchors and Fishers."""
    draws = torch.randn, torch.randn, torch.randn, torch.rand
    return [
        [laid_out(draw(size).to(device, dtype), layout) for size in sizes]
        for draw, dtype, layout in zip(draws, dtypes, layouts, strict=True)
    ]


def check(grads, params, anchors, fishers, weight=3.0):
    moved, before = flat(params) - flat(anchors), flat(grads)
    value, gradient = 3 * (flat(fishers) * moved**2).sum(), 6 * flat(fishers) * moved
    added = ck.quadratic_penalty_(grads, params, anchors, fishers, weight=weight)
    term = ck.quadratic_penalty(
        [p.requires_grad_() for p in params], anchors, fishers, weight=weight
    )
    assert added.dtype == term.dtype == torch.float32
    assert max(relative_error(added, value), relative_error(term, value)) < 1e-6
    assert relative_error(flat(grads), before + gradient) < max(
        1e-6, torch.finfo(grads[0].dtype).eps / 2
    )
    assert relative_error(flat(torch.autograd.grad(0.5 * term, params)), 0.5 * gradient) < max(
        1e-6, torch.finfo(params[0].dtype).eps / 2
    )


@given(
    sizes=st.lists(shapes, min_size=1, max_size=3),
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 4),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 4),
)
def test_any_shapes_dtypes_and_strides(device, sizes, dtypes, layouts):
    check(*lists(sizes, device, dtypes, layouts))


@pytest.mark.parametrize("dtype", DTYPES)
def test_several_chunks_and_tables_with_the_weight_on_the_device(device, dtype):
    sizes = [(70001,), (0,), (16384,), *[(3,)] * MANY]
    check(*lists(sizes, device, [dtype] * 4), weight=torch.tensor(3.0, device=device))


def test_the_thread_count_does_not_change_the_value():
    operands, threads, values = lists([(300_000,)] * 2)[1:], torch.get_num_threads(), []
    with ck.use_backend("cpu"):
        for count in (1, 3, threads):
            torch.set_num_threads(count)
            values.append(float(ck.quadratic_penalty(*operands)))
    assert len(set(values)) == 1


def test_no_parameters_cost_nothing():
    assert ck.quadratic_penalty([], [], []) == ck.quadratic_penalty_([], [], [], []) == 0


def test_gradcheck():
    def penalty(*tensors):
        return ck.quadratic_penalty(tensors[:2], tensors[2:4], tensors[4:], weight=3.0)

    inputs = [wide(tensor) for group in lists([(3,), (2, 2)])[1:] for tensor in group]
    assert torch.autograd.gradcheck(penalty, inputs)
    assert torch.autograd.gradgradcheck(penalty, inputs)
    assert torch.autograd.gradcheck(penalty, [*inputs[:2], *(t.detach() for t in inputs[2:])])


def test_opcheck_and_compile(fused_device):
    grads, *operands = lists([(5,), (2, 3)], fused_device)
    ops, weight = torch.ops.clkernels, torch.tensor(2.0)
    torch.library.opcheck(ops.quadratic_penalty_.default, (grads, *operands, weight))
    torch.library.opcheck(ops.quadratic_penalty_backward.default, (*operands, weight))
    operands[0] = [param.requires_grad_() for param in operands[0]]
    torch.library.opcheck(ops.quadratic_penalty.default, (*operands, weight))
    before, version = flat(grads), grads[0]._version
    add, term = (
        torch.compile(function, fullgraph=True, backend="aot_eager")
        for function in (ck.quadratic_penalty_, ck.quadratic_penalty)
    )
    add(grads, *operands, weight=2.0)
    expected = torch.autograd.grad(term(*operands, weight=2.0), operands[0])
    assert relative_error(flat(grads) - before, flat(expected)) < 1e-5
    ck.quadratic_penalty_(grads[:1], *(group[:1] for group in operands))
    assert grads[0]._version > version


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g, p, a, f: (g[:1], p, a, f), "grads has 1 tensors"),
        (lambda g, p, a, f: ([], p, a, f), "grads has 0 tensors"),
        (lambda g, p, a, f: (g, p, [a[0], a[1][:2]], f), r"anchors\[1\] has shape"),
        (lambda g, p, a, f: (g, p, a, [f[0], f[1].long()]), r"fishers\[1\] is torch.int64"),
        (lambda g, p, a, f: ([g[0], g[0]], p, a, f), "shares memory"),
        (lambda g, p, a, f: (g, p, g, f), "shares memory with anchors"),
        (lambda g, p, a, f: ([g[0], g[1].to("meta")], p, a, f), "is on meta"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(change, message):
    operands = lists([(3,), (3,)])
    before = flat(operands[0])
    with pytest.raises((ValueError, TypeError), match=message):
        ck.quadratic_penalty_(*change(*operands))
    assert torch.equal(flat(operands[0]), before)
