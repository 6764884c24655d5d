"""A step's batches share one pass through a model with BatchNorm, where that changes nothing."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import cltrain
from cltrain import models
from cltrain.training.objective import BatchStatistics
from tests.helpers import flat, relative_error

OPTIONS = {"method": "derpp", "tasks": 2, "steps": 2, "batch_size": 6, "replay_size": 4}
OPTIONS |= {"train_per_class": 4, "test_per_class": 2, "lr": 0.01, "device": "cpu"}


class Own(nn.Module):
    """`use(norm, rows)` applies its BatchNorm layer."""

    def __init__(self, use, norm=nn.BatchNorm1d):
        super().__init__()
        self.first, self.norm, self.head = nn.Linear(64, 8, bias=False), norm(8), nn.Linear(8, 6)
        self.use = use

    def forward(self, inputs):
        return self.head(self.use(self.norm, self.first(inputs.flatten(1))).tanh())


def once(norm, rows):
    return norm(rows)


def repeated_in_backward(reentrant):
    """The layer keeps no running statistics, whose order of updates would differ."""
    return Own(
        lambda norm, rows: checkpoint(norm, rows, use_reentrant=reentrant),
        lambda width: nn.BatchNorm1d(width, track_running_stats=False),
    )


def trained(arrays, model, **options):
    """The model's state after a run, and the sizes of its training passes."""
    model, passes = copy.deepcopy(model), []
    model.register_forward_pre_hook(lambda m, x: passes.append(len(x[0])) if m.training else None)
    cltrain.run(model=model, dataset=arrays, **OPTIONS | options)
    return flat(v for v in model.state_dict().values() if v.is_floating_point()), passes


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: models.build("convnet", (1, 8, 8), 6), {}),
        (lambda: models.build("convnet", (1, 8, 8), 6), {"refresh": "diagonal"}),
        (lambda: Own(once), {}),
        (lambda: repeated_in_backward(False), {}),
        (lambda: repeated_in_backward(True), {}),
    ],
    ids=["convnet", "refresh", "own", "checkpointing", "reentrant checkpointing"],
)
def test_a_run_ends_where_one_with_separate_passes_does(arrays, make, options):
    model = make()
    joined, passes = trained(arrays, model, **options)
    with mock.patch.object(BatchStatistics, "can_keep_apart", return_value=False):
        separate, separate_passes = trained(arrays, model, **options)
    assert (passes[-1], separate_passes[-3:]) == (14, [6, 4, 4])
    assert relative_error(joined, separate) < 1e-5


@pytest.mark.parametrize(
    "model",
    [
        Own(lambda norm, rows: norm(norm(rows))),
        Own(lambda norm, rows: norm(rows.repeat(2, 1))[: len(rows)]),
        Own(lambda norm, rows: norm(rows.T.expand(2, -1, -1))[0].T),
        Own(once, type("Subclass", (nn.BatchNorm1d,), {})),
    ],
    ids=["called twice", "two rows a sample", "samples last", "subclass"],
)
def test_other_uses_of_statistics_keep_separate_passes(arrays, model):
    assert trained(arrays, model)[1][-3:] == [6, 4, 4]


def test_a_lone_sample_without_a_variance_keeps_its_own_pass(arrays):
    assert trained(arrays, Own(once), replay_size=1)[1][-3:] == [6, 1, 1]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", ["convnet", "slim-resnet18"])
def test_a_built_in_model_can_be_scripted_traced_and_hooked(name):
    model, inputs, called = models.build(name, (3, 8, 8), 5), torch.randn(6, 3, 8, 8), set()
    expected = model(inputs)
    for converted in (torch.jit.script(model), torch.fx.symbolic_trace(model)):
        assert relative_error(converted(inputs), expected) < 1e-4
    for module in model.modules():
        module.register_forward_hook(lambda layer, *_: called.add(layer))
    assert relative_error(model(inputs), expected) < 1e-4
    assert called == set(model.modules())
