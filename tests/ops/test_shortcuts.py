"""The eager shortcuts on the CPU must do what their ops do, and leave all else to them."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import clkernels as ck
from clkernels.backends.native import shortcuts
from clkernels.ops import batch, dots, reservoir
from tests.helpers import DTYPES, LAYOUTS, laid_out

OPS = (
    (batch, "_OP"),
    (dots, "_ADD"),
    (reservoir, "reservoir_update_"),
    (reservoir, "reservoir_draw"),
)


@contextlib.contextmanager
def only(route):
    """Closes the other route, so that a comparison cannot take the same one twice."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(ck.use_backend("cpu"))
        if route == "op":
            stack.enter_context(mock.patch.object(shortcuts, "_COMPILED", None))
        for module, name in OPS if route == "shortcut" else ():
            stack.enter_context(mock.patch.object(module, name, side_effect=AssertionError(name)))
        yield


def assert_same_by_both_routes(work):
    """`work` returns the tensors that it made or wrote."""
    outcomes = []
    for route in ("op", "shortcut"):
        torch.manual_seed(0)
        with only(route), ck.record_backends() as used:
            tensors = work()
        outcomes.append((used, [(t.tolist(), t.dtype, t.stride()) for t in tensors]))
    assert outcomes[0] == outcomes[1]


@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 6), st.integers(1, 20)),
    taken=st.lists(st.none() | st.integers(1, 5), min_size=1, max_size=10),
    layout=st.sampled_from(LAYOUTS),
    padding=st.integers(0, 3),
    switches=st.tuples(*[st.booleans()] * 3),
    dtype=st.sampled_from(DTYPES),
)
def test_assemble_batch(shape, taken, layout, padding, switches, dtype):
    flip, standardizes, last = switches
    memory_format = torch.channels_last if last else torch.contiguous_format

    def work():
        images = [laid_out(torch.randint(256, (3, *shape)).byte(), layout) for _ in taken]
        rows = [count and torch.randint(3, (count,)) for count in taken]
        mean, std = torch.rand(2, shape[0]) + 0.1 if standardizes else (None, None)
        rng = torch.tensor([5, 7])
        options = {"padding": padding, "flip": flip, "dtype": dtype, "memory_format": memory_format}
        return ck.assemble_batch(images, rows, mean=mean, std=std, rng=rng, **options), rng

    assert_same_by_both_routes(work)


@given(
    capacity=st.integers(1, 20),
    counts=st.lists(st.integers(1, 12), min_size=1, max_size=6),
    dtype=st.sampled_from([*DTYPES, torch.uint8, torch.bool, torch.float64]),
)
def test_a_replay_buffer(capacity, counts, dtype):
    def work():
        buffer, drawn = ck.nn.ReplayBuffer(capacity), []
        for count in counts:
            logits = torch.randn(count, 2, requires_grad=True)
            buffer.add(torch.randint(3, (count, 5)).to(dtype), torch.arange(count), logits=logits)
            drawn += buffer.sample(count).values()
        assert not any(column.requires_grad for column in buffer.columns.values())
        return *drawn, buffer.state

    assert_same_by_both_routes(work)


@given(
    shapes=st.lists(st.lists(st.integers(1, 9), max_size=3), min_size=1, max_size=5),
    alpha=st.sampled_from([-0.3, 0.0, torch.tensor(1.7)]),
)
def test_multi_add(shapes, alpha):
    def work():
        ys = [nn.Parameter(torch.randn(shape)) for shape in shapes]
        ck.multi_add_(ys, [torch.randn(shape) for shape in shapes], alpha=alpha)
        return ys

    assert_same_by_both_routes(work)


def test_autograd_hears_of_each_write():
    written = total, store, state, rng = [
        torch.ones(3),
        torch.zeros(4, 2),
        torch.zeros(3).long(),
        torch.zeros(2).long(),
    ]
    with only("shortcut"):
        ck.multi_add_([total], [torch.ones(3)])
        reservoir.update_([store], [torch.ones(2, 2)], state)
        reservoir.draw(state, 4, 2)
        ck.assemble_batch(torch.zeros(1, 1, 2, 2).byte(), flip=True, rng=rng)
    assert [tensor._version for tensor in written] == [1, 1, 2, 1]


def test_the_reservoir_refuses_the_same_arguments():
    store, state = torch.zeros(4, 2), torch.tensor([0, 0, 2])
    for stores, values, message in (
        ([store], [store[:2]], "shares memory"),
        ([store], [torch.ones(2, 3)], "has shape"),
        ([store], [torch.ones(2, 2).int()], "must be torch.int32"),
        ([store, torch.zeros(3)], [torch.ones(2, 2), torch.ones(2)], "has shape"),
        ([store, torch.zeros(4)], [torch.ones(2, 2), torch.ones(3)], "has shape"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            reservoir.update_(stores, values, state)
    with pytest.raises(ValueError, match="2 rows that are held"):
        reservoir.draw(state, 4, 3)
    assert not store.any()
    assert state.tolist() == [0, 0, 2]


def test_a_subclass_and_another_backend_still_get_the_op():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    ck.multi_add_([torch.ones(2)], [torch.ones(2).as_subclass(Watched)])
    assert torch.ops.clkernels.multi_add_.default in seen
    with ck.record_backends() as used:
        ck.multi_add_([torch.ones(2)], [torch.ones(2).double()])
        with ck.use_backend("reference"):
            ck.assemble_batch(torch.zeros(1, 1, 2, 2).byte())
    assert used == {"multi_add_": "reference", "assemble_batch": "reference"}
