import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from clkernels.nn import merge_models


def merged(base, *vectors, **options):
    base = torch.tensor(base)
    tuned = ({"w": base + torch.tensor(vector)} for vector in vectors)
    return (merge_models({"w": base}, tuned, **options)["w"] - base).tolist()


def test_each_rule_is_its_formula():
    pair = [10.0, 20.0], [1.0, -3.0], [-2.0, 2.0]
    assert merged(*pair) == [-2, -3]
    assert merged(*pair, scale=0.5) == [-1, -1.5]
    assert merged(*pair, rule="sum", scale=0.25) == [-0.25, -0.25]
    assert merged(*pair, rule="mean") == [-0.5, -0.5]
    assert merged([0.0], [2.0], [-2.0]) == [-2]  # the later wins a tie


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(-4, 4).map(float), min_size=3, max_size=3), min_size=2))
def test_merging_one_at_a_time_equals_merging_all(vectors):
    base = [1.0, -8.0, 0.0]
    largest = [max(reversed(column), key=abs) for column in zip(*vectors, strict=True)]
    assert merged(base, *vectors) == largest
    for rule in ("magmax", "sum"):
        earlier = merged(base, *vectors[:-1], rule=rule)
        assert merged(base, earlier, vectors[-1], rule=rule) == merged(base, *vectors, rule=rule)


@pytest.mark.parametrize("rule", ["magmax", "sum", "mean"])
def test_a_whole_model_merges_into_one_that_works_and_no_argument_changes(rule):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    states = [copy.deepcopy(model.state_dict())]
    for _ in range(3):
        for _ in range(30):
            model(0.1 * torch.randn(8, 3))
        states.append(copy.deepcopy(model.state_dict()))
    before = copy.deepcopy(states)
    result = merge_models(states[0], states[1:], rule=rule, scale=2)
    variances = torch.stack([state["1.running_var"] for state in states[1:]])
    torch.testing.assert_close(result["1.running_var"], variances.mean(0))
    assert result["1.num_batches_tracked"] == 90
    model.load_state_dict(result)
    assert model.eval()(torch.randn(4, 3)).isfinite().all()
    for tensor in result.values():
        tensor.add_(1)
    torch.testing.assert_close(states, before, rtol=0, atol=0)


def test_16_bit_weights_are_summed_in_fp32_and_a_nan_stays():
    base = {"w": torch.zeros(1, dtype=torch.bfloat16)}
    result = merge_models(base, [{"w": base["w"] + 1}] * 512, rule="sum")["w"]
    assert (result.dtype, result.item()) == (torch.bfloat16, 512)
    assert torch.tensor(merged([0.0], [1.0], [torch.nan], [2.0])).isnan().all()


@pytest.mark.parametrize(
    ("tuned", "options", "message"),
    [
        ([], {}, "holds no state dict"),
        ({"w": torch.ones(2)}, {}, "put a single one in a list"),
        ([{"v": torch.ones(2)}], {}, r"tuned\[0\] has the key v"),
        ([{"w": torch.ones(1)}], {}, r"w has shape \(1,\)"),
        ([{"w": torch.ones(2)}], {"rule": "ties"}, "one of magmax, sum, mean"),
        ([{"w": torch.ones(2)}], {"scale": torch.nan}, "must be finite"),
    ],
)
def test_bad_input_is_named(tuned, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        merge_models({"w": torch.zeros(2)}, tuned, **options)
