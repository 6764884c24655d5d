import copy
import io

import pytest
import torch

import clkernels as ck
from tests.curvature.dense import BATCH, as_vector, dense_fisher, small_network
from tests.helpers import flat, relative_error


def wander(network):
    for param in network.parameters():
        param.data += torch.randn_like(param)


@pytest.mark.parametrize("curvature", ["diagonal", "kfac"])
def test_both_forms_are_the_dense_quadratic(curvature):
    network = small_network()
    penalty = ck.objective.WeightPenalty(network, curvature, fisher_kind="exact", fisher_decay=0.5)
    assert penalty(3.0) == penalty.add_to_grads_(3.0) == 0
    penalty.update([BATCH]), penalty.update([BATCH])
    fisher, anchor = 1.5 * dense_fisher(network, curvature), as_vector(network)
    wander(network)
    moved = as_vector(network) - anchor
    with torch.autocast("cpu", torch.bfloat16):
        values = penalty.add_to_grads_(3.0), penalty(3.0)
    values[1].backward()
    assert max(relative_error(value, 3 * moved @ fisher @ moved) for value in values) < 1e-5
    assert relative_error(as_vector(network, lambda param: param.grad), 12 * fisher @ moved) < 1e-5


@pytest.mark.parametrize("curvature", ["diagonal", "kfac", "ekfac"])
def test_new_rows_are_free_and_the_state_is_whole(curvature):
    network = small_network()
    penalty = ck.objective.WeightPenalty(network, curvature)
    penalty.update([BATCH])
    wander(network)
    before = penalty().detach()
    torch.save(penalty.state_dict(), file := io.BytesIO())
    ck.nn.grow_linear(network[3], 5)
    network[3].weight.data[3:] = 9
    twin = ck.objective.WeightPenalty(copy.deepcopy(network), curvature)
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    twin().backward()
    assert relative_error(penalty.add_to_grads_(), before) < 1e-6
    grads = (flat(param.grad for param in each.model.parameters()) for each in (penalty, twin))
    assert relative_error(*grads) < 1e-5
    assert not network[3].weight.grad[3:].any()


@pytest.mark.parametrize("curvature", ["diagonal", "kfac"])
def test_an_update_in_inference_mode_and_a_replaced_head(curvature):
    network = small_network()
    penalty = ck.objective.WeightPenalty(network, curvature)
    with torch.inference_mode():
        penalty.update([BATCH]), penalty.update([BATCH])
    network[3] = torch.nn.Linear(4, 3)
    penalty().backward()
    assert network[3].weight.grad.all()
