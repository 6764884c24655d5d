import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clkernels.backends.reference import philox
from clkernels.ops.reservoir import reservoir_draw, reservoir_update_
from tests.helpers import LAYOUTS, laid_out


def below(counts, seed, offset, place):
    words = philox.words(torch.tensor([seed, offset]), place, philox.NOISE, 0, 4 * len(counts))
    pairs = words.view(-1, 4)[:, :2].tolist()
    return [(a << 31 | b >> 1) % count for (a, b), count in zip(pairs, counts, strict=True)]


@given(
    capacity=st.integers(0, 12),
    sizes=st.lists(st.sampled_from([0, 1, 3, 9, 300]), min_size=1, max_size=5),
    widths=st.lists(st.sampled_from([0, 1, 5, 16]), max_size=10),
    layout=st.sampled_from(LAYOUTS),
)
def test_batches_do_what_one_sample_at_a_time_does(device, capacity, sizes, widths, layout):
    total, kept = sum(sizes), {}
    for number, drawn in enumerate(below(range(1, total + 1), 5, 0, 1)):
        kept[number if number < capacity else drawn] = number
    rows = [kept[slot] for slot in range(min(capacity, total))]
    columns = [torch.arange(total), torch.randint(256, (total, 3), dtype=torch.uint8)]
    columns = [own.to(device) for own in columns + [torch.randn(total, w) for w in widths]]
    stores = [laid_out(own.new_zeros(capacity, *own.shape[1:]), layout) for own in columns]
    state = torch.tensor([5, 9, 0], device=device)
    for batch in zip(*(laid_out(own, layout).split(sizes) for own in columns), strict=True):
        reservoir_update_(stores, list(batch), state)
    assert state.tolist() == [5, 9, total]
    for store, column in zip(stores, columns, strict=True):
        assert torch.equal(store[: len(rows)], column[rows])


@given(held=st.sampled_from([0, 1, 2, 7, 40, 500]), share=st.floats(0, 1), full=st.booleans())
def test_a_draw_is_the_start_of_a_fisher_yates_shuffle(device, held, share, full):
    count, order = round(share * held), list(range(held))
    for step, drawn in enumerate(below(range(held, held - count, -1), 3, 8, 2)):
        order[step], order[step + drawn] = order[step + drawn], order[step]
    state = torch.tensor([3, 8, held + 99 * full], device=device)
    assert reservoir_draw(state, held + 5 * (not full), count).tolist() == order[:count]
    assert state[1] == 9


def test_opcheck_and_compile(fused_device):
    store, values = (torch.randn(n, 3, device=fused_device) for n in (4, 9))
    state = torch.tensor([1, 0, 4], device=fused_device)
    torch.library.opcheck(reservoir_update_, ([store], [values], state))
    torch.library.opcheck(reservoir_draw, (state, 4, 3))

    def step(store, state):
        reservoir_update_([store], [values], state)
        return store[reservoir_draw(state, 4, 3)]

    expected = step(store.clone(), state.clone())
    assert torch.equal(
        torch.compile(step, fullgraph=True, backend="aot_eager")(store, state), expected
    )


def test_bad_input_is_named_before_anything_is_written():
    store, state = torch.zeros(4, 3), torch.tensor([1, 0, 2])
    for values, message in (
        (torch.ones(2, 4), r"values\[0\] has shape"),
        (torch.ones(2, 3).half(), "torch.float16"),
        (store[:2], "shares memory"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            reservoir_update_([store], [values], state)
    with pytest.raises(ValueError, match="the 2 rows that are held"):
        reservoir_draw(state, 4, 3)
    assert (state.tolist(), store.any()) == ([1, 0, 2], False)
