import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clkernels.analysis import Prequential, in_top_k


@given(st.integers(1, 9), st.integers(1, 7), st.integers(0, 99))
def test_the_top_k_are_those_of_a_sort(classes, k, seed):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randn(20, classes, generator=generator)
    labels = torch.randint(classes, (20,), generator=generator)
    better = (scores > scores.gather(1, labels[:, None])).sum(1)
    assert torch.equal(in_top_k(scores, labels, k), better < k)


def test_a_right_answer_among_ties_is_in_the_top_five():
    assert in_top_k(torch.zeros(1, 50), torch.tensor([0])).all()
    with pytest.raises(ValueError, match="labels"):
        in_top_k(torch.zeros(2, 5), torch.zeros(2, 1))


@pytest.mark.parametrize("answers", [lambda labels: torch.eye(3)[labels], lambda labels: labels])
def test_the_first_batch_of_a_class_scores_no_hit_for_it(answers):
    stream = Prequential()
    assert stream.accuracy is None
    for labels in map(torch.tensor, ([0, 0], [0, 2, 2], [2, 1, 0])):
        state, stream = stream.state_dict(), Prequential()
        stream.load_state_dict(state)
        stream.add(answers(labels), labels)
    assert (stream.accuracy, stream.seen) == (100 * 3 / 8, [0, 1, 2])


def test_an_unseen_class_takes_no_answer_away():
    stream = Prequential()
    for _ in range(2):
        stream.add(torch.tensor([[9.0, 1.0]]), torch.tensor([1]))
    assert stream.accuracy == 50
