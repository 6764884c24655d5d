import collections
import io
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, SubsetRandomSampler

from clkernels.integrations import Continual, collating
from clkernels.integrations.batch_memory import BatchMemory
from clkernels.integrations.fingerprint import fingerprint
from clkernels.integrations.replay import Replay, equal_shares
from clkernels.integrations.storable import decoded, encoded
from tests.integrations.stopping import assert_equal


def pieces(batch):
    found = collating.pieces_of(batch)
    return [found.make(number) for number in range(len(found.sizes))]


@given(st.lists(st.integers(1, 6), max_size=8), st.integers(0, 20))
def test_the_memory_holds_the_samples_of_the_least_draws(sizes, capacity):
    memory, draws, twin = BatchMemory(capacity), random.Random(0), random.Random(0)
    for batch in torch.arange(sum(sizes)).split(sizes) if sizes else ():
        memory.offer({"ids": batch}, draws)
    wanted = sorted((twin.random(), sample) for sample in range(sum(sizes)))[:capacity]
    assert [(draw, int(piece["ids"])) for draw, _, piece in memory.held] == wanted


@given(st.lists(st.integers(0, 30), min_size=1, max_size=9), st.integers(0, 60))
def test_shares_fill_the_memory_and_differ_only_for_small_tasks(sizes, total):
    shares = equal_shares(sizes, total)
    assert sum(shares) == min(total, sum(sizes))
    for share, size in zip(shares, sizes, strict=True):
        assert share == size or max(shares) - 1 <= share < size


@pytest.mark.parametrize(("samples", "wanted"), [(32, [4] * 8), (4, [1] * 4 + [0] * 4)])
def test_replay_counts_samples_and_draws_batches_across_tasks(samples, wanted):
    model, replayed = torch.nn.Linear(1, 2), []
    continual, optimizer = Continual(model, replay=samples), torch.optim.SGD(model.parameters())
    for task in range(8):
        batches = [(torch.randn(16, 1), torch.full((16,), task)) for _ in range(3)]
        continual.begin_task(batches)
        for batch in batches:
            continual.complete_gradients(optimizer, [batch], lambda own, _: replayed.extend(own))
        continual.end_task(list, list)
    memory = continual.state_dict()["memory"]
    assert [[int(e[2][1]) for e in held] for held in memory] == [
        [task] * count for task, count in enumerate(wanted)
    ]
    inputs, labels = replayed[-1]
    assert len(inputs.unique()) == min(16, samples)
    assert len(labels.unique()) >= 4


def collated(rows, left):
    def padded(row, value):
        padding = [value] * (max(map(len, rows)) - len(row))
        return padding + row if left else row + padding

    return {
        "input_ids": torch.tensor([padded(row, 9) for row in rows]),
        "attention_mask": torch.tensor([padded([1] * len(row), 0) for row in rows]),
        "labels": torch.tensor([padded(row, -100) for row in rows]),
        "names": [str(row) for row in rows],
    }


texts = st.lists(st.lists(st.integers(0, 8), min_size=1, max_size=6), min_size=2, max_size=4)


@given(texts, texts, st.booleans())
def test_text_is_padded_anew_as_its_collator_would(first, second, left):
    first = [[1], [1, 2], *first]  # Its first row shows the side of the padding.
    chosen = [pieces(collated(first, left))[0], *pieces(collated(second, left))[1:]]
    assert len(set(map(collating.form_of, chosen))) == 1
    assert_equal(collating.joined(chosen, 0), collated([first[0], *second[1:]], left))


def test_samples_with_unknown_padding_are_replayed_with_their_own_shape_and_equally_often():
    memory, draws = BatchMemory(100), random.Random(0)
    for count, length in ((6, 3), (2, 5)):
        memory.offer((torch.ones(count, length), torch.ones(count)), draws)
    replay = Replay(100, [memory.held])
    shapes = collections.Counter(replay.draw(4, draws, 0)[0].shape for _ in range(400))
    assert shapes.keys() == {(4, 3), (2, 5)}
    assert 70 < shapes[2, 5] < 130


def test_a_batch_that_cannot_be_taken_apart_stays_whole():
    batch, memory = {"patches": torch.randn(7, 2), "labels": torch.arange(3)}, BatchMemory(7)
    for seed in range(4):
        memory.offer(batch, random.Random(seed))
    assert_equal(memory.batches(8, 0), [batch, batch])


def test_what_a_batch_holds_is_stored_safely_or_refused():
    batch = collections.UserDict(ids=np.arange(3), files=[Path("a.png")], weight=np.float32(2))
    torch.save(encoded(batch), stream := io.BytesIO())
    back = decoded(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    assert (type(back), repr(back)) == (collections.UserDict, repr(batch))
    with pytest.raises(TypeError, match="holds a range"):
        encoded([torch.ones(1), range(3)])


def test_a_fingerprint_sees_the_data_but_not_its_augmentation_or_order():
    class Augmented(list):
        def __getitem__(self, index):
            return super().__getitem__(index) + torch.rand(()) + random.random()

    data, state = Augmented(torch.arange(40.0)), torch.get_rng_state()
    mark = fingerprint(data)
    assert torch.equal(torch.get_rng_state(), state)
    assert mark == fingerprint(DataLoader(data, 4, shuffle=True)) is not None
    halves = (DataLoader(data, sampler=SubsetRandomSampler(range(n, 40, 2))) for n in range(2))
    assert (
        len({mark, fingerprint(Augmented(torch.arange(1.0, 41))), *map(fingerprint, halves)}) == 4
    )
    assert fingerprint(iter(data)) is None
