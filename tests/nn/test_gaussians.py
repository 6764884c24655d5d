import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import clkernels as ck
from tests.helpers import relative_error


@pytest.mark.parametrize("shared", [False, True])
@settings(derandomize=True, deadline=None, max_examples=15)
@given(cut=st.integers(1, 29))
def test_the_moments_do_not_depend_on_how_the_samples_arrive(shared, cut):
    torch.manual_seed(0)
    features, labels = torch.randn(30, 4) + 3, torch.arange(30) % 3
    first, resumed = (ck.nn.ClassGaussians(4, shared=shared) for _ in range(2))
    first.update(features[:cut], labels[:cut])
    resumed.load_state_dict(first.state_dict())
    resumed.update(features[cut:], labels[cut:])
    each = torch.stack([features[label::3].T.cov() for label in range(3)])
    assert relative_error(resumed.covariance(1), each.mean(0) if shared else each[1]) < 1e-5
    assert relative_error(resumed.means[1], features[1::3].mean(0)) < 1e-5
    assert resumed.counts.tolist() == [10] * 3
