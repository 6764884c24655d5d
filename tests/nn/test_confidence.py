import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from clkernels.nn import Familiarity, calibrating_scale, left_out_nearness, varying_directions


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


def test_directions_that_vary_within_classes_count_less():
    torch.manual_seed(0)
    centres, poses, labels = torch.randn(5, 200), torch.randn(3, 200), torch.arange(1500) % 5
    x = centres[labels] + torch.randn(1500, 200) + torch.randn(1500, 3) @ poses
    known, foreign = x[labels < 4], x[labels == 4]

    def rejected(directions):
        near = Familiarity(centres[:4], directions=directions).fit(known[600:])
        return (Familiarity(**near.state_dict())(foreign) < 0.8).float().mean()

    directions = varying_directions(known[:600], labels[labels < 4][:600], centres[:4])
    assert rejected(directions) > 0.99
    assert Familiarity(centres[:4], directions=directions).nearness(known).std() < (
        0.8 * Familiarity(centres[:4]).nearness(known).std()
    )


@given(st.integers(2, 40), st.integers(2, 40))
def test_the_directions_whiten_by_the_shrunk_covariance(count, width):
    torch.manual_seed(0)
    centre, x = torch.randn(1, width).double(), torch.randn(count, width).double()
    directions = varying_directions(x, torch.zeros(count).long(), centre)
    unit, eye = F.normalize(centre), torch.eye(width).double()
    offsets = F.normalize(x) @ (eye - unit.T @ unit)
    scatter, whitening = offsets.T @ offsets, eye - directions.T @ directions
    shrunk = eye + scatter / (5 * scatter.trace() / width)
    torch.testing.assert_close(whitening @ shrunk @ whitening, eye)


@pytest.mark.parametrize("whitens", [False, True])
def test_left_out_samples_lie_as_far_as_fresh_ones(whitens):
    torch.manual_seed(0)
    labels = torch.arange(2120) % 10
    x = F.normalize(torch.randn(10, 128)[labels] + 1.5 * torch.randn(2120, 128))
    own, fresh, labels = x[:120], x[120:], labels[:120]
    sums = torch.zeros(10, 128).index_add(0, labels, own)
    near = Familiarity(sums, directions=varying_directions(own, labels, sums) if whitens else None)
    wanted = near.nearness(fresh).mean()
    assert abs(left_out_nearness(own, labels, sums, whitens=whitens).mean() - wanted) < 0.03
    assert near.nearness(own).mean() > wanted + 0.08


def test_a_lone_sample_cannot_be_left_out():
    x = F.normalize(torch.randn(3, 8))
    assert not len(left_out_nearness(x, torch.arange(3), x, whitens=True))
