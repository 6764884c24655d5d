import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck
from tests.helpers import DTYPES, LAYOUTS, MANY, flat, laid_out, relative_error, shapes, wide

KINDS = st.tuples(st.sampled_from(DTYPES), st.sampled_from(LAYOUTS))


def draw(sizes, device="cpu", dtype=None, layout=""):
    return [laid_out(torch.randn(size).to(device, dtype), layout) for size in sizes]


def check(lists, alpha=-3.0):
    rows = torch.stack([flat(tensors) for tensors in lists])
    gram, dot = ck.multi_gram(lists), ck.multi_dot(lists[0], lists[-1])
    assert gram.dtype == dot.dtype == torch.float32
    assert relative_error(gram, rows @ rows.T) < 1e-7
    assert relative_error(dot, rows[0] @ rows[-1]) < 1e-7
    assert torch.equal(gram, gram.T)
    ck.multi_add_(lists[0], lists[-1], alpha=alpha)
    error = relative_error(flat(lists[0]), rows[0] - 3 * rows[-1])
    assert error < max(1e-6, torch.finfo(lists[0][0].dtype).eps / 2)


@given(
    sizes=st.lists(shapes, min_size=1, max_size=3), kinds=st.lists(KINDS, min_size=2, max_size=9)
)
def test_any_shapes_dtypes_and_strides(device, sizes, kinds):
    check([draw(sizes, device, *kind) for kind in kinds])


@pytest.mark.parametrize("dtype", DTYPES)
def test_several_chunks_and_tables_with_alpha_on_the_device(device, dtype):
    sizes = [(70001,), (0,), (32768,), *[(3,)] * MANY]
    check([draw(sizes, device, dtype) for _ in range(2)], torch.tensor(-3.0, device=device))


def test_a_sum_that_fp32_would_lose(device):
    big = 1e4 * torch.randn(50_000, device=device)
    xs, ys = [big, big[:1] * 0 + 0.25, big], [big, big[:1] * 0 + 1, -big]
    assert float(ck.multi_dot(xs, ys)) == pytest.approx(0.25, abs=0.01)


def test_the_thread_count_does_not_change_the_bits():
    lists, threads, grams = [draw([(300_000,)] * 2) for _ in range(2)], torch.get_num_threads(), []
    with ck.use_backend("cpu"):
        for count in (1, 3, threads):
            torch.set_num_threads(count)
            grams.append(flat([ck.multi_gram(lists), ck.multi_dot(*lists)]))
    assert torch.equal(grams[0], grams[1])


def test_nothing_is_flattened():
    xs, ys = draw([(100_000,)] * 3), draw([(100_000,)] * 3)
    with ck.use_backend("cpu"), torch.profiler.profile(profile_memory=True) as profile:
        ck.multi_dot(xs, ys), ck.multi_gram([xs, ys]), ck.multi_add_(xs, ys)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 1000


def test_empty_lists():
    assert ck.multi_dot([], []) == 0
    assert ck.multi_gram([[], []]).tolist() == [[0, 0], [0, 0]]
    ck.multi_add_([], [])


def test_gradcheck():
    inputs = [wide(tensor) for tensor in draw([(3,), (2, 2)] * 2)]
    for op in (ck.multi_dot, lambda *lists: ck.multi_gram(lists)):
        assert torch.autograd.gradcheck(lambda *t, op=op: op(t[:2], t[2:]), inputs)
        assert torch.autograd.gradgradcheck(lambda *t, op=op: op(t[:2], t[2:]), inputs)


def test_opcheck_and_compile(fused_device):
    xs, ys = (draw([(5,), (2, 3)], fused_device) for _ in range(2))
    ops, leaves = torch.ops.clkernels, [x.clone().requires_grad_() for x in xs]
    torch.library.opcheck(ops.multi_dot.default, (leaves, ys))
    torch.library.opcheck(ops.multi_gram.default, (leaves + ys, 2))
    torch.library.opcheck(ops.multi_add_.default, (xs, ys, torch.tensor(2.0)))

    def project(xs):
        ck.multi_add_(xs, ys, alpha=-ck.multi_dot(xs, ys) / ck.multi_gram([ys])[0, 0])

    torch.compile(project, fullgraph=True, backend="aot_eager")(xs)
    assert abs(float(flat(xs) @ flat(ys))) < 1e-5
    version = xs[0]._version
    project(xs)
    assert xs[0]._version > version


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: ck.multi_dot(x, y[:1]), "ys has 1 tensors"),
        (lambda x, y: ck.multi_dot([], y), "ys has 2 tensors"),
        (lambda x, y: ck.multi_dot(x, [y[0], y[1][:2]]), r"ys\[1\] has shape"),
        (lambda x, y: ck.multi_dot(x[0], y), "not one tensor"),
        (lambda x, y: ck.multi_gram([x, y[:1]]), r"lists\[1\] has 1 tensors"),
        (lambda x, y: ck.multi_gram([x, [y[0], y[1].long()]]), r"lists\[1\]\[1\] is torch.int64"),
        (lambda x, y: torch.ops.clkernels.multi_gram(x, 3), "do not make 3 lists"),
        (lambda x, y: ck.multi_add_([x[0], x[0]], y), "shares memory"),
        (lambda x, y: ck.multi_add_(x, [y[0], y[1].to("meta")]), "is on meta"),
        (lambda x, y: ck.multi_add_(x, y, alpha=torch.nan), "alpha must be finite"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(call, message):
    xs, ys = draw([(3,), (3,)]), draw([(3,), (3,)])
    before = flat(xs)
    with pytest.raises((ValueError, TypeError), match=message):
        call(xs, ys)
    assert torch.equal(flat(xs), before)
