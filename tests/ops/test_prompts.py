import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import clkernels as ck
from clkernels.ops import prompts as ops
from tests.helpers import (
    DTYPES,
    LAYOUTS,
    assert_same_with_gradients,
    laid_out,
    relative_error,
    wide,
)

TRAINED = ("keys", "prompts", "attention")


def problem(device="cpu", batch=5, layers=2, components=4, width=9, rank=3):
    tensors = {
        "queries": torch.randn(batch, width),
        "keys": torch.randn(layers, components, width),
        "prompts": torch.randn(layers, components, 2, width),
        "basis": torch.linalg.qr(torch.randn(width, rank)).Q.T,
        "attention": torch.randn(layers, components, width),
    }
    return {name: t.to(device).requires_grad_(name in TRAINED) for name, t in tensors.items()}


def by_formula(queries, keys, prompts, basis=None, attention=None, frozen=0):
    def held(tensor):
        return torch.cat([tensor[:, :frozen].detach(), tensor[:, frozen:]], 1)

    keys = held(keys)
    if basis is not None:
        keys = torch.cat([keys[:, :frozen], (keys - keys @ basis.T @ basis)[:, frozen:]], 1)
    seen = queries[:, None, None] * (1 if attention is None else held(attention))
    return torch.einsum("blm,lmpd->lbpd", F.cosine_similarity(seen, keys, dim=3), held(prompts))


def check(tensors, frozen):
    exact = {name: wide(tensor) for name, tensor in tensors.items()}
    names = [name for name, tensor in tensors.items() if tensor.requires_grad]
    found = ck.prompt_mix(**tensors, frozen=frozen)
    assert found.dtype == tensors["prompts"].dtype
    inputs = ([group[name] for name in names] for group in (tensors, exact))
    assert_same_with_gradients(found, by_formula(**exact, frozen=frozen), *inputs)


@given(
    size=st.tuples(
        st.integers(3, 6), st.integers(1, 3), st.integers(3, 5), st.sampled_from([9, 33])
    ),
    rank=st.integers(0, 3),
    frozen=st.integers(0, 3),
    left_out=st.sets(st.sampled_from(["basis", "attention"])),
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 5),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 5),
)
def test_it_matches_float64(row_device, size, rank, frozen, left_out, dtypes, layouts):
    items = zip(problem(row_device, *size, rank).items(), dtypes, layouts, strict=True)
    tensors = {
        name: laid_out(tensor.detach().to(dtype), layout).requires_grad_(name in TRAINED)
        for (name, tensor), dtype, layout in items
        if name not in left_out
    }
    check(tensors, frozen)


@pytest.mark.parametrize("left_out", ["basis", "attention"])
def test_many_tiles_with_bf16_queries_under_autocast(row_device, left_out):
    tensors = problem(row_device, batch=35, layers=3, components=12, width=140)
    del tensors[left_out]
    with torch.autocast(row_device.type, torch.bfloat16):
        check(tensors | {"queries": tensors["queries"].bfloat16()}, frozen=10)


@pytest.mark.parametrize("trained", [4, 7, 10, 11])
def test_long_prompts_and_any_number_of_trained_components(row_device, trained):
    tensors = problem(row_device, batch=7, layers=2, components=12)
    check(
        tensors | {"prompts": torch.randn(2, 12, 3, 1401).to(row_device).requires_grad_()},
        12 - trained,
    )


@pytest.mark.parametrize("name", ["queries", "keys", "prompts", "basis", "attention"])
def test_each_gradient_alone(row_device, name):
    check({n: t.detach().requires_grad_(n == name) for n, t in problem(row_device).items()}, 1)


@pytest.mark.parametrize("attends", [False, True])
def test_rows_of_zeros_have_cosine_0_and_gradient_0(row_device, attends):
    tensors = problem(row_device)
    tensors["queries"][0], tensors["keys"].data[0, 3], tensors["attention"].data[1, 3] = 0, 0, 0
    mixed = ck.prompt_mix(**tensors | ({} if attends else {"attention": None}), frozen=1)
    mixed.sum().backward()
    assert not mixed[:, 0].any()
    assert not tensors["keys"].grad[0, 3].any()
    assert all(tensors[name].grad.isfinite().all() for name in TRAINED[: 2 + attends])


def test_squares_past_the_range_of_fp16(row_device):
    tensors = problem(row_device)
    check(tensors | {"queries": (400 * tensors["queries"]).half()}, 0)


@pytest.mark.parametrize("empty", ["batch", "layers", "components", "width"])
def test_an_empty_dimension(row_device, empty):
    tensors = problem(row_device, rank=0, **{empty: 0})
    mixed = ck.prompt_mix(**tensors)
    mixed.sum().backward()
    assert mixed.shape == (
        len(tensors["keys"]),
        len(tensors["queries"]),
        *tensors["prompts"].shape[2:],
    )
    assert not mixed.any()
    assert not any(tensors[name].grad.any() for name in TRAINED)


def test_the_backward_does_no_arithmetic_for_frozen_components():
    def operations(components):
        tensors, frozen = problem(components=components), components - 12
        with ck.use_backend("cpu"), torch.no_grad():
            mixed, *saved = ops._mix(*tensors.values(), frozen)
            with FlopCounterMode(display=False) as counter:
                ops._backward(mixed, *saved, *tensors.values(), frozen, True, True)
        return counter.get_total_flops()

    assert operations(12) == operations(50) > 0


def test_gradcheck():
    inputs = [*map(wide, problem(batch=2, layers=1, components=2, width=3, rank=1).values())]

    def mix(queries, keys, prompts, basis, attention):
        return ck.prompt_mix(queries, keys, prompts, basis=basis, attention=attention)

    assert torch.autograd.gradcheck(mix, inputs)
    assert torch.autograd.gradgradcheck(mix, inputs)
    inputs[0].requires_grad_(False), inputs[3].requires_grad_(False)
    assert torch.autograd.gradcheck(mix, inputs)


@pytest.mark.parametrize("plain", [False, True])
def test_opcheck(fused_row_device, plain):
    tensors = problem(fused_row_device) | ({"basis": None, "attention": None} if plain else {})
    tensors["queries"].requires_grad_(plain)
    torch.library.opcheck(torch.ops.clkernels.prompt_mix.default, (*tensors.values(), 1))
    with torch.no_grad():
        pool = *(t if t is None else t.detach() for t in tensors.values()), 1
        arguments = *torch.ops.clkernels.prompt_mix(*pool), *pool, True, not plain
    torch.library.opcheck(torch.ops.clkernels.prompt_mix_backward.default, arguments)


def test_compile(fused_row_device):
    compiled = torch.compile(ck.prompt_mix, fullgraph=True, backend="aot_eager")
    for batch, frozen in ((32, 1), (7, 2)):
        tensors = problem(fused_row_device, batch)
        found, expected = (mix(**tensors, frozen=frozen) for mix in (compiled, ck.prompt_mix))
        grads = (torch.autograd.grad(out.sum(), tensors["keys"])[0] for out in (found, expected))
        assert torch.equal(found, expected)
        assert relative_error(*grads) < 1e-6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"queries": torch.ones(9)}, r"queries has shape \(9,\), but must be \[batch, width\]"),
        ({"keys": torch.ones(2, 4, 8)}, "keys has shape .*width=9"),
        ({"prompts": torch.ones(2, 3, 2, 9)}, "prompts has shape .*components=4"),
        ({"basis": torch.ones(2, 8)}, "basis has shape"),
        ({"attention": torch.ones(2, 4, 1)}, "attention has shape"),
        ({"attention": torch.ones(2, 4, 9).long()}, "attention is torch.int64"),
        ({"basis": torch.ones(2, 9, device="meta")}, "basis.* is on meta"),
        ({"frozen": 5}, "frozen is 5, but there are 4"),
        ({"frozen": -1}, "frozen is -1"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ck.prompt_mix(**problem() | change)
