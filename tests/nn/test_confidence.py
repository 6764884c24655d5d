import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clkernels.nn import Familiarity, calibrating_scale


@given(st.sampled_from([1e-4, 0.3, 1, 5000]), st.sampled_from([2, 10, 30]))
def test_the_scale_undoes_any_factor_on_true_logits(factor, classes):
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, classes)
    labels = logits.softmax(1).multinomial(1)[:, 0]
    assert factor * calibrating_scale(factor * logits, labels) == pytest.approx(1, abs=0.1)


def test_a_few_right_answers_make_nothing_certain():
    scale = calibrating_scale(torch.eye(2).repeat(6, 1), torch.arange(12) % 2)
    assert float(torch.tensor(scale).sigmoid()) == pytest.approx(12.25 / 12.5, abs=2e-3)


def test_scores_that_no_factor_changes_and_bad_input():
    for scores in (torch.zeros(3, 1), torch.zeros(3, 2), torch.eye(3).log()):
        assert calibrating_scale(scores, torch.zeros(3).long()) == 1
    with pytest.raises(ValueError, match="must be"):
        calibrating_scale(torch.zeros(3, 2), torch.zeros(2))
    with pytest.raises(ValueError, match="must be"):
        Familiarity(torch.eye(2)).fit(torch.ones(1, 2))


@pytest.mark.parametrize("classes", [1, 2, 30])
def test_a_threshold_turns_away_its_share_of_known_samples_and_the_foreign_ones(classes):
    centres = torch.randn(classes + 1, 256)
    known = centres[torch.arange(6000) % classes] + torch.randn(6000, 256)
    familiarity = Familiarity(centres[:-1]).fit(known[:3000])
    assert (familiarity(known[3000:]) < 0.8).float().mean() == pytest.approx(0.8 / 11, abs=0.02)
    assert familiarity(centres[-1] + torch.randn(100, 256)).max() < 0.01
