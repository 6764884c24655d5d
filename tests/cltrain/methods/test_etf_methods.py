import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import clkernels as ck
import cltrain
from clkernels.nn import herd
from cltrain.training.objective import Objective
from tests.cltrain.experiments import experiment, trained
from tests.helpers import flat, relative_error

QUICK = {"tasks": 3, "epochs": 5, "batch_size": 8, "buffer_size": 60, "device": "cpu"}
# The default weights suit thousands of steps, and these runs take fifty a task.
GENTLE = {"align": 5, "distill": 5}


def ending_in(*layers):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), *layers)


def features_of(model, inputs):
    return F.normalize(model[:-1](inputs))


def in_second_task(arrays, **options):
    """The strategy after a few steps of task 2, a step to look at, and the model of task 1."""
    run = experiment(arrays, **options)
    tasks, run.tasks = run.tasks, run.tasks[:1]
    run.train(None, progress=False)
    strategy = run.stepper.strategy
    teacher = strategy.network.frozen_copy().model
    run.stepper.begin_task(tasks[1])
    batches = strategy.training_samples(tasks[1]).batches(16, shuffle=torch.Generator())
    for _ in range(3):
        run.stepper.step(*next(batches))
    return strategy, Objective(strategy).draw(*next(batches)), teacher


@pytest.mark.parametrize(
    "options",
    [
        *({"method": method} for method in ("pronc", "icarl", "ncm")),
        {"method": "nct", "method_options": GENTLE},
        *({"method": method, "add": "pronc"} for method in ("er", "derpp", "icarl")),
        {"method": "derpp", "add": "pronc", "refresh": "diagonal"},
        {"method": "pronc", "method_options": GENTLE | {"etf": "fixed", "features": "before-relu"}},
    ],
    ids=str,
)
def test_each_remembers_and_classifies_through_the_kernel(arrays, options):
    outcome = cltrain.run(dataset=arrays, **QUICK | options)
    assert outcome["summary"]["class_il"] > 80
    assert outcome["backends"]["etf_logits"] == "cpu"
    assert len(outcome["collapse"]) == 3


@pytest.mark.parametrize("host", ["pronc", "derpp"])
def test_pronc_adds_its_two_terms_on_all_samples(arrays, host):
    group, more = ("method", {}) if host == "pronc" else ("pronc", {"add": "pronc"})
    weights = {f"{group}.align": 2, f"{group}.distill": 30, f"{group}.features": "head-input"}
    strategy, step, teacher = in_second_task(arrays, method=host, **weights, **more)
    inputs, labels = (
        torch.cat([batch[part] for batch in step.batches.values()]) for part in (0, 1)
    )
    assert labels.min() < 2 <= labels.max()
    unit, etf = features_of(strategy.model, inputs), strategy.plugins[0].etf()
    aligned, kept = ((unit * to).sum(1) for to in (etf[labels], features_of(teacher, inputs)))
    with_terms = Objective(strategy).loss(step).total
    step.terms.pop()
    expected = (2 * (aligned - 1) ** 2 + 30 * (kept - 1) ** 2).mean() / 2
    assert relative_error(with_terms - Objective(strategy).loss(step).total, expected) < 1e-5
    assert len(etf) == 4


def test_proncs_first_task_is_plain_and_knows_nothing_of_later_classes(arrays):
    def after_first_task(classes):
        data = {key: value[arrays[f"y{key[1:]}"] < classes] for key, value in arrays.items()}
        torch.manual_seed(0)
        run = experiment(data, method="pronc", tasks=classes // 2)
        run.tasks = run.tasks[:1]
        assert not any("etf" in op for op in run.train(None, progress=False)["backends"])
        return flat([*run.stepper.strategy.model.parameters(), run.strategy.plugins[0].etf()])

    assert torch.equal(after_first_task(4), after_first_task(6))


def test_the_users_own_head_grows_and_no_buffer_is_needed(arrays):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2))
    options = {"buffer_size": 0, "momentum": 0.5, "refresh": "diagonal"}
    outcome = cltrain.run(model=model, dataset=arrays, method="pronc", **QUICK | options)
    assert model[-1].weight.shape == (6, 32)
    assert not model[-1]._forward_pre_hooks
    assert outcome["summary"]["task_il"] > 70
    drifts = [task["vertex_drift"] for task in outcome["collapse"]]
    assert drifts == pytest.approx([None, 1 - math.sqrt(4 / 6), 1 - math.sqrt(18 / 20)], abs=1e-6)


def test_a_model_that_keeps_an_activation_and_a_last_batch_of_one(arrays):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = ending_in(nn.BatchNorm1d(8)), nn.Linear(8, 6)

        def forward(self, inputs):
            self.last = self.body(inputs)
            return self.head(input=self.last)

    outcome = cltrain.run(
        model=Model(), dataset=arrays, method="icarl", **QUICK | {"buffer_size": 9}
    )
    assert outcome["summary"]["task_il"] > 80


def test_the_ablations(arrays):
    def run(**options):
        return cltrain.run(dataset=arrays, method="pronc", method_options=options, **QUICK)

    whole, linear = run(), run(classifier="linear")
    assert "etf_logits" not in linear["backends"]
    assert linear["collapse"] == whole["collapse"]
    assert run(align=0)["collapse"][-1]["etf_distance"] > 2 * whole["collapse"][-1]["etf_distance"]
    assert run(distill=0)["collapse"] != whole["collapse"]
    assert run(etf="fixed")["collapse"][-1]["vertex_drift"] < 1e-6


@pytest.mark.parametrize("model", ["mlp", "slim-resnet18"])
def test_features_before_the_relu_can_be_negative(arrays, model):
    run = experiment(arrays, method="nct", model=model, **{"method.features": "before-relu"})
    features = run.stepper.strategy.features(run.tasks[0].train[:4])
    assert features.min() < 0
    assert features.shape == (4, run.stepper.strategy.network.head.in_features)


def test_ncts_new_targets_move_from_the_means_to_the_vertices(arrays):
    run = experiment(arrays, method="nct")
    strategy, task = run.stepper.strategy, run.tasks[1]
    run.stepper.begin_task(task)
    mean = F.normalize(
        features_of(strategy.model, task.train.inputs[task.train.labels == 2] / 255).mean(0), dim=0
    )
    strategy.begin_epoch(0, 4)
    torch.testing.assert_close(
        strategy.targets[2], F.normalize(3 * mean + strategy.etf()[2], dim=0)
    )
    torch.testing.assert_close(strategy.targets[:2], strategy.etf()[:2])
    strategy.begin_epoch(3, 4)
    torch.testing.assert_close(strategy.targets, strategy.etf())


def test_icarls_loss_and_its_balanced_buffer(arrays):
    strategy, step, teacher = in_second_task(arrays, method="icarl", buffer_size=20)
    ((inputs, labels, *_),) = step.batches.values()
    targets = torch.cat([teacher(inputs)[:, :2].sigmoid(), F.one_hot(labels, 4)[:, 2:]], 1)
    expected = F.binary_cross_entropy(strategy.model(inputs)[:, :4].sigmoid(), targets)
    assert relative_error(Objective(strategy).loss(step).total, expected) < 1e-5
    held = trained(arrays, method="icarl", buffer_size=20)[0].memory.samples()
    assert held.labels.bincount().tolist() == [4, 4, 3, 3, 3, 3]


def test_herding_is_the_greedy_match_of_the_mean():
    features, picks = torch.randn(30, 5, dtype=torch.float64), []
    for _ in range(12):
        rest = [row for row in range(30) if row not in picks]
        picks.append(
            min(rest, key=lambda row: features[[*picks, row]].mean(0).dist(features.mean(0)))
        )
    assert herd(features, 12).tolist() == picks
    assert sorted(herd(features, 99).tolist()) == list(range(30))


def test_ncm_on_a_pretrained_model_changes_no_weight(arrays):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 6)).requires_grad_(False)
    before = flat(model.parameters())
    options = {"method": "ncm", "method_options": {"train_first": False}}
    assert cltrain.run(model=model, dataset=arrays, **QUICK | options)["summary"]["class_il"] == 100
    assert torch.equal(flat(model.parameters()), before)


def test_the_collapse_measures():
    vertices, labels = ck.etf_vertices(torch.eye(4, 6)), torch.arange(40) % 4
    aside = 0.5 * torch.eye(6)[5] * torch.where(torch.arange(40) < 20, 1, -1)[:, None]
    collapse = ck.analysis.Collapse(4)
    collapse.add(7 * (vertices[labels] + aside), labels)
    expected = {
        "within_class_spread": 0.25,
        "nearest_etf_distance": 0,
        "etf_distance": 4 / 3,
        "vertex_drift": 2,
    }
    assert collapse.measures(vertices.roll(1, 0), -vertices.roll(1, 0)[:2]) == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "pronc", "tasks": [1, 5]}, "first task has one class.*--tasks"),
        (
            {
                "method": "nct",
                "model": nn.Sequential(nn.Flatten(), nn.Linear(64, 5), nn.Linear(5, 6)),
            },
            "6 classes.*wider",
        ),
        ({"method": "icarl", "buffer_size": 5}, "class with none.*at least 6"),
        ({"method": "ncm", "model": nn.Sequential(nn.Conv2d(1, 6, 8), nn.Flatten())}, "nn.Linear"),
        (
            {"method": "ncm", "model": ending_in(nn.Linear(8, 3), nn.ConstantPad1d((0, 3), 0))},
            "nn.Linear",
        ),
        (
            {"method": "pronc", "model": ending_in(nn.Linear(8, 2), nn.BatchNorm1d(2))},
            "cannot grow",
        ),
        ({"method": "pronc", "model": ending_in(weight_norm(nn.Linear(8, 2)))}, "cannot grow"),
        (
            {
                "method": "nct",
                "model": ending_in(nn.Linear(8, 6)),
                "method_options": {"features": "before-relu"},
            },
            "nn.ReLU",
        ),
        ({"method": "nct", "add": "pronc"}, "does not go with nct"),
        ({"method": "er", "add": "proncs"}, "Did you mean 'pronc'"),
        ({"method": "er", "add_options": {"pronc": {"align": 1}}}, "without --add pronc"),
    ],
)
def test_a_hopeless_run_is_refused_with_the_remedy(arrays, options, message):
    with pytest.raises(cltrain.InputError, match=message):
        cltrain.run(dataset=arrays, **QUICK | options)
