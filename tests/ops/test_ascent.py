import mmap
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import clkernels as ck
from clkernels.backends.reference import philox
from tests.helpers import DTYPES, LAYOUTS, flat, laid_out, relative_error, shapes

STEP = {"lr": 0.8, "damping": 0.3}


def operands(sizes, device, dtypes=(torch.float32,) * 3):
    draws = (torch.randn, torch.randn, torch.rand)
    return [
        [draw(size).to(device, dtype) for size in sizes]
        for draw, dtype in zip(draws, dtypes, strict=True)
    ]


def state(device="cpu"):
    return torch.tensor([11, 4], device=device)


def exact(params, grads, fishers, **options):
    """The new weights in float64. Converting keeps a dense tensor's memory order."""
    wide = [
        [torch.empty_like(t, device="cpu", dtype=torch.float64).copy_(t) for t in group]
        for group in (params, grads, fishers)
    ]
    with ck.use_backend("reference"):
        ck.fisher_ascent_(*wide, **options, rng=state())
    return flat(wide[0])


def test_the_reference_is_the_formula():
    (param,), (grad,), (fisher,) = lists = operands([(5, 7)], "cpu", (torch.float64,) * 3)
    normal = philox.normals(state(), 0, 0, 35, torch.float64).view(5, 7)
    plain = -0.8 * grad / (fisher + 0.3) + (2 * 0.8 * 0.4 / (fisher + 0.3)).sqrt() * normal
    normalized = -0.8 * (param.norm() * grad / grad.norm() + 0.4**0.5 * normal) / (fisher + 0.3)
    for normalize, update in ((False, plain), (True, normalized)):
        found = exact(*lists, lr=-0.8, damping=0.3, temperature=0.4, normalize=normalize)
        assert relative_error(found, flat([param + update])) < 1e-14


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_every_element_matches_float64(device, temperature, normalize):
    lists = operands([(), (0, 3), (63,), (64,), (65,), (8193,), (3, 32771), (270_001,)], device)
    options = STEP | {"temperature": temperature, "normalize": normalize}
    before, expected = flat(lists[0]), exact(*lists, **options)
    ck.fisher_ascent_(*lists, **options, rng=state(device))
    assert relative_error(flat(lists[0]) - before, expected - before) < 1e-6
    torch.testing.assert_close(flat(lists[0]), expected, rtol=2e-6, atol=5e-6)


@given(
    sizes=st.lists(shapes, min_size=1, max_size=4),
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 3),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 4),
    normalize=st.booleans(),
)
def test_any_shapes_dtypes_and_strides(device, sizes, dtypes, layouts, normalize):
    lists = operands(sizes, device, dtypes)
    lists.append([torch.zeros_like(param) for param in lists[0]])
    *lists, saved = (
        [laid_out(tensor, layout) for tensor in group]
        for group, layout in zip(lists, layouts, strict=True)
    )
    before, expected = flat(lists[0]), exact(*lists, **STEP, normalize=normalize)
    ck.fisher_ascent_(*lists, **STEP, rng=state(device), saved=saved, normalize=normalize)
    # Stochastic rounding may take either neighbour of the exact value.
    spacing = torch.finfo(dtypes[0]).eps
    torch.testing.assert_close(flat(lists[0]), expected, rtol=max(spacing, 2e-6), atol=5e-6)
    assert torch.equal(flat(saved), before)


def test_a_channels_last_weight_with_a_contiguous_gradient(device):
    (param,), grads, fishers = operands([(8, 5, 3, 3)], device)
    param = torch.nn.Parameter(param.contiguous(memory_format=torch.channels_last))
    expected = exact([param.detach()], grads, fishers, **STEP)
    ck.fisher_ascent_([param], grads, fishers, **STEP, rng=state(device))
    assert relative_error(flat([param]), expected) < 1e-6


def test_more_tensors_than_one_table_holds(device):
    lists = operands([(index % 7,) for index in range(800)], device)
    expected = exact(*lists, **STEP, temperature=0.0, normalize=True)
    ck.fisher_ascent_(*lists, **STEP, temperature=0.0, normalize=True)
    assert relative_error(flat(lists[0]), expected) < 1e-6


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_rounding_takes_the_same_neighbour_as_the_reference(device, dtype):
    lists = operands([(20_001,)], "cpu", (dtype, dtype, torch.float32))
    for tensor in (lists[0][0], lists[1][0]):
        tensor[:5000] *= 1e-5  # subnormal in fp16
    moved = [[tensor.to(device, copy=True) for tensor in group] for group in lists]
    ck.fisher_ascent_(*moved, **STEP, temperature=0.0, rng=state(device))
    with ck.use_backend("reference"):
        ck.fisher_ascent_(*lists, **STEP, temperature=0.0, rng=state())
    assert (flat(moved[0]) != flat(lists[0])).sum() <= 10


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_small_steps_add_up_in_16_bits(fused_device, dtype):
    weight, grad = torch.ones(2, 512, dtype=dtype, device=fused_device)
    fisher = torch.zeros_like(weight)
    for _ in range(1000):
        ck.fisher_ascent_([weight], [grad], [fisher], lr=1e-4, damping=1.0, temperature=0.0)
    assert float(weight.float().mean()) == pytest.approx(1.1, abs=0.005)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_zero_step_keeps_every_16_bit_value(device, dtype):
    before = torch.arange(-(2**15), 2**15).short().view(dtype).to(device)
    weight, zeros = before.clone(), torch.zeros_like(before)
    ck.fisher_ascent_([weight], [zeros], [zeros], **STEP, temperature=0.0)
    torch.testing.assert_close(weight, before, rtol=0, atol=0, equal_nan=True)


def test_a_zero_gradient_takes_no_normalized_step(device):
    params, grads, fishers = operands([(100,), (100,)], device)
    grads[0].zero_()
    before = [param.clone() for param in params]
    ck.fisher_ascent_(params, grads, fishers, **STEP, normalize=True)
    assert [torch.equal(a, b) for a, b in zip(params, before, strict=True)] == [True, False]


def test_an_infinite_fisher_holds_its_weight(device):
    params, grads, _ = operands([(100,)], device)
    before = flat(params)
    ck.fisher_ascent_(params, grads, [torch.full_like(params[0], torch.inf)], **STEP)
    assert torch.equal(flat(params), before)


def test_scalars_may_be_tensors(device):
    lists = operands([(100,)], device)
    expected = exact(*lists, lr=0.5, damping=0.25, temperature=2.0)
    lr, damping, temperature = torch.tensor([0.5, 0.25, 2.0], device=device)
    ck.fisher_ascent_(
        *lists, lr=lr.double(), damping=damping[None], temperature=temperature, rng=state(device)
    )
    assert relative_error(flat(lists[0]), expected) < 1e-6


@pytest.mark.parametrize("normalize", [False, True])
def test_the_thread_count_changes_no_bit(normalize):
    (param,), grads, fishers = operands([(300_001,)], "cpu")
    outcomes, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            outcomes.append(param.clone())
            with ck.use_backend("cpu"):
                ck.fisher_ascent_(
                    outcomes[-1:], grads, fishers, **STEP, rng=state(), normalize=normalize
                )
    finally:
        torch.set_num_threads(usual)
    assert torch.equal(*outcomes)


def test_nothing_is_allocated_that_grows_with_the_parameters():
    lists = operands([(1000, 1000)], "cpu")
    saved = [torch.empty(1000, 1000)]
    with ck.use_backend("cpu"), torch.profiler.profile(profile_memory=True) as profile:
        ck.fisher_ascent_(*lists, **STEP, saved=saved, normalize=True)
    assert sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) < 1000


@pytest.mark.large
def test_past_two_to_the_31_elements(fused_device):
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12e9:
        pytest.skip("too little memory")
    size = 2**31 + 17
    weight = torch.zeros(size, dtype=torch.bfloat16, device=fused_device)
    # Pages that are only read take no memory.
    pages = mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE)
    zeros = torch.frombuffer(pages, dtype=torch.bfloat16).to(fused_device)
    ck.fisher_ascent_([weight], [zeros], [zeros], lr=0.5, damping=1.0, rng=state(fused_device))
    expected = philox.normals(state(), 0, 2**31 - 16, 33, torch.float64)
    torch.testing.assert_close(flat([weight[-33:]]), expected, rtol=2**-7, atol=1e-6)
    assert not torch.equal(weight[-17:], weight[:17])


def test_backward_through_old_weights_raises(device):
    (param,), grads, fishers = operands([(4,)], device)
    loss = param.requires_grad_().square().sum()
    ck.fisher_ascent_([param], grads, fishers, **STEP)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_opcheck(fused_device):
    lists = operands([(3, 4), (5,)], fused_device)
    saved = [torch.zeros_like(param) for param in lists[0]]
    arguments = (*lists, saved, *torch.tensor([0.1, 1.0, 1.0]), state(fused_device), False)
    report = torch.library.opcheck(torch.ops.clkernels.fisher_ascent_.default, arguments)
    assert set(report.values()) == {"SUCCESS"}


def test_compiled_equals_eager_and_does_not_recompile_each_step(fused_device):
    def step(weight, batch, rng, lr):
        grad = batch.mean(0)
        ck.fisher_ascent_([weight], [grad], [grad.square()], lr=lr, damping=1.0, rng=rng)

    compiled = torch.compile(step, fullgraph=True)
    eager, ours = ((torch.ones(9, device=fused_device), state(fused_device)) for _ in range(2))
    for index, size in enumerate([32, 7, 32, 7, 5, 32]):
        batch, lr = torch.randn(size, 9, device=fused_device), 0.1 * (index + 1)
        step(eager[0], batch, eager[1], lr)
        with torch.compiler.set_stance("fail_on_recompile" if index > 2 else "default"):
            compiled(ours[0], batch, ours[1], lr)
    assert relative_error(ours[0] - 1, eager[0] - 1) < 1e-5
    assert torch.equal(ours[1], eager[1])


def test_autocast_changes_nothing(device):
    lists = operands([(30, 30)], device)
    expected = exact(*lists, **STEP, normalize=True)
    with torch.autocast(device.type, torch.bfloat16):
        ck.fisher_ascent_(*lists, **STEP, rng=state(device), normalize=True)
    assert relative_error(flat(lists[0]), expected) < 1e-6
