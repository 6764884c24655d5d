import io

import pytest
import torch

import clkernels as ck


def filled(capacity, count, seed=0):
    buffer = ck.nn.ReplayBuffer(capacity, generator=torch.Generator().manual_seed(seed))
    for part in torch.arange(count).split(8):
        buffer.add(part, -part, logits=part[:, None].float().requires_grad_())
    return buffer


def test_every_sample_is_kept_and_drawn_with_the_same_probability():
    kept, drawn = torch.zeros(2, 20)
    for seed in range(2000):
        buffer = filled(5, 20, seed)
        kept[buffer.columns["inputs"]] += 1
        drawn[buffer.sample(2)["inputs"]] += 1
    assert (kept / 2000 - 0.25).abs().max() < 0.035
    assert (drawn / 2000 - 0.1).abs().max() < 0.025


def test_a_sample_is_whole_rows_and_all_of_them_while_there_are_few():
    batch = filled(100, 20).sample(32)
    assert sorted(batch["inputs"].tolist()) == list(range(20))
    assert torch.equal(batch["labels"], -batch["inputs"])
    assert not batch["logits"].requires_grad
    assert ck.nn.ReplayBuffer(5).sample(3) == {}
    assert len(filled(0, 20).draw(3)) == 0


def test_memory_is_taken_as_samples_arrive_or_when_reserved():
    buffer = filled(10**12, 20)
    assert len(buffer) == 20 <= len(buffer.columns["inputs"]) <= 40
    buffer.reserve(1000)
    assert len(buffer.columns["inputs"]) == 1020
    assert buffer.columns["inputs"][:20].tolist() == list(range(20))


@pytest.mark.parametrize("count", [0, 5, 50])
def test_a_loaded_buffer_goes_on_as_the_saved_one(count):
    saved, loaded = (
        torch.nn.ModuleDict({"memory": own}) for own in (filled(9, count), filled(9, 3, 1))
    )
    torch.save(saved.state_dict(), file := io.BytesIO())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    batches, new = [], torch.arange(100, 130)
    for owner in (saved, loaded.half()):
        owner.memory.add(new, -new, logits=new[:, None].float())
        batches.append(owner.memory.sample(6))
    torch.testing.assert_close(*batches, rtol=0, atol=0)


def test_bad_input_leaves_the_buffer_as_it_was():
    buffer, rows = filled(9, 20), torch.arange(4)
    before = buffer.state_dict()
    for columns, message in (
        ({"labels": rows}, "the buffer holds inputs, logits, labels, not inputs, labels"),
        ({"labels": rows[:3]}, "labels has 3 rows"),
        (
            {"labels": rows, "logits": torch.ones(4, 2).double()},
            r"holds logits as torch.float32 \(1,\)",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            buffer.add(rows, **columns)
    with pytest.raises(ValueError, match="another capacity than 12"):
        ck.nn.ReplayBuffer(12).load_state_dict(before)
    torch.testing.assert_close(buffer.state_dict(), before)


@pytest.mark.parametrize("capacity", [4, 20])
def test_logits_widen_with_the_head(capacity):
    buffer = ck.nn.ReplayBuffer(capacity)
    for width in (2, 3):
        rows = torch.full((6,), width)
        buffer.add(rows, logits=torch.ones(6, width))
    held = buffer.sample(20)
    assert torch.equal(held["logits"], (torch.arange(3) < held["inputs"][:, None]).float())
    with pytest.raises(ValueError, match=r"holds logits as torch.float32 \(3,\)"):
        buffer.add(rows, logits=torch.ones(6, 2))


def test_a_draw_among_some_samples_is_even_and_ignores_the_spare_room():
    buffer, counts = filled(100, 20), torch.zeros(20)
    buffer.reserve()
    buffer.columns["inputs"][20:] = 0
    for _ in range(1000):
        drawn = buffer.sample(2, buffer.columns["inputs"] % 4 == 0)["labels"].neg()
        assert drawn[0] != drawn[1]
        counts[drawn] += 1
    assert counts[::4].sum() == 2000
    assert (counts[::4] / 1000 - 0.4).abs().max() < 0.05


def test_a_draw_among_too_few_samples_keeps_its_size():
    buffer = filled(20, 20)
    inputs = buffer.columns["inputs"]
    assert sorted(buffer.draw(6, inputs > 17).tolist()) == [18] * 3 + [19] * 3
    assert torch.equal(filled(20, 20).draw(6, inputs < 0), filled(20, 20).draw(6))
    assert len(filled(0, 20).draw(3, torch.zeros(0, dtype=torch.bool))) == 0
    with pytest.raises(ValueError, match="among must be 20 booleans"):
        buffer.draw(6, inputs)
