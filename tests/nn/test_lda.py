import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from clkernels.nn import StreamingLDA


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 60), st.sampled_from([1e-4, 0.3]))
def test_any_stream_equals_scikit_learns_fit_at_once(size, shrinkage):
    analysis = pytest.importorskip("sklearn.discriminant_analysis")
    labels = torch.randperm(60) % 4
    features = (torch.randn(60, 5) @ torch.randn(5, 5) + torch.randn(4, 5)[labels]).double()
    # scikit-learn shrinks toward the mean variance, which this makes 1.
    features /= (
        np.mean([features[labels == c].var(0, correction=0).mean() for c in range(4)]) ** 0.5
    )
    ours = StreamingLDA(5, shrinkage)
    for batch in zip(features.split(size), labels.split(size), strict=True):
        ours.update(*batch)
    theirs = analysis.LinearDiscriminantAnalysis("lsqr", shrinkage).fit(features, labels)
    loaded = StreamingLDA(5, shrinkage)
    loaded.load_state_dict(ours.state_dict())
    expected = theirs.decision_function(features) - np.log(0.25)
    np.testing.assert_allclose(loaded(features), expected, rtol=1e-7, atol=1e-7)


def test_a_class_without_samples_is_never_predicted_and_bad_input_changes_nothing():
    lda = StreamingLDA(2)
    lda.update(torch.randn(4, 2), torch.tensor([0, 2, 0, 2]))
    with pytest.raises(ValueError, match="must be finite"):
        lda.update(torch.full((1, 2), torch.nan), torch.tensor([1]))
    assert lda(torch.randn(3, 2)).isinf().all(0).tolist() == [False, True, False]


@given(st.sampled_from([1e-4, 1.0, 1e4]), st.sampled_from([1, 2, 15]))
def test_the_chosen_shrinkage_does_about_as_well_as_the_means_with_few_samples(unit, each):
    torch.manual_seed(0)
    centres, labels = 0.4 * torch.randn(10, 128), torch.arange(1000) % 10
    features, count = centres[labels] + torch.randn(1000, 128), 10 * each
    lda = StreamingLDA(128)
    lda.update(unit * features[:count], labels[:count])
    nearest = torch.cdist(unit * features[count:].double(), lda.means).argmin(1)
    found = lda(unit * features[count:]).argmax(1)
    ours, theirs = ((own == labels[count:]).float().mean() for own in (found, nearest))
    assert ours > theirs - 0.02
