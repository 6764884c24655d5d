"""`rank` and `bf16_products` in the classes that keep a curvature."""

import copy

import pytest
import torch

import clkernels as ck
from tests.curvature.dense import BATCH, as_vector, dense_fisher, small_network
from tests.helpers import relative_error
from tests.optim.test_curvatures import closure_of, make

CASES = [(2, False, 1e-5), (4, False, 1e-5), (2, True, 3e-2), (None, True, 3e-2)]


@pytest.mark.parametrize(("rank", "bf16", "tolerance"), CASES)
def test_steps_and_the_penalty_are_those_of_the_truncated_matrix(rank, bf16, tolerance):
    model, options, visited = small_network(), {"rank": rank, "bf16_products": bf16}, []
    fisher, anchor = 2 * dense_fisher(model, "kfac", rank), as_vector(model)
    refresh = make("refresh", model, "kfac", lr=3.0, temperature=0, **options)
    natural = make("natural", model, "kfac", lr=2.0, alpha=3.0, **options)
    penalty = ck.objective.WeightPenalty(model, "kfac", fisher_kind="exact", **options)
    for update in 2 * (refresh.update_curvature, natural.update_curvature, penalty.update):
        update([BATCH])

    refresh.step(closure_of(model, visited))
    (before, gradient), (unlearned, _) = visited
    step = torch.linalg.solve(fisher / fisher.diagonal().mean() + torch.eye(47), gradient)
    assert relative_error(unlearned - before, 3 * step) < tolerance

    natural.step(closure_of(model, visited))
    before, gradient = visited[-1]
    step = torch.linalg.solve(3 * fisher + torch.eye(47), gradient)
    assert relative_error(before - as_vector(model), 2 * step) < tolerance

    moved = as_vector(model) - anchor
    for add in (lambda: penalty().backward(), penalty.add_to_grads_):
        model.zero_grad(), add()
        assert relative_error(as_vector(model, lambda p: p.grad), 2 * fisher @ moved) < tolerance


def test_the_state_holds_no_wide_matrix_and_new_outputs_are_free():
    model = small_network()
    penalty = ck.objective.WeightPenalty(model, "kfac", rank=2)
    penalty.update([BATCH])
    state = copy.deepcopy(penalty.state_dict())
    tensors = [t for t in ck.torch_private.leaves(state["curvature"]) if torch.is_tensor(t)]
    assert max(min(t.shape) for t in tensors if t.dim() == 2) == 3
    model[3].weight.data += torch.randn(3, 4)
    value = penalty().item()
    ck.nn.grow_linear(model[3], 5)
    model[3].weight.data[3:] += 1
    resumed = ck.objective.WeightPenalty(model, "kfac", rank=2)
    resumed.load_state_dict(state)
    assert [penalty().item(), resumed().item()] == pytest.approx([value, value], rel=1e-5)
    resumed.update([BATCH])
    assert resumed.state_dict()["curvature"]["low_rank_blocks"]["3"][4][1].shape == (5, 2)


@pytest.mark.parametrize(
    ("curvature", "options"),
    [("diagonal", {"rank": 2}), ("ekfac", {"rank": 2}), ("diagonal", {"bf16_products": True})],
)
def test_an_option_that_would_be_ignored_is_refused(curvature, options):
    with pytest.raises(ValueError, match="is an option of"):
        make("refresh", small_network(), curvature, **options)
