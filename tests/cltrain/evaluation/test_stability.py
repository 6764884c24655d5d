"""--analyze, the schedules, a head for each task, and the methods that turn the gradient."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import cltrain
from cltrain.methods.gem import dual_solution
from cltrain.training.objective import Objective
from tests.cltrain.experiments import FROZEN, METHODS, experiment, trained
from tests.helpers import flat, relative_error


@pytest.mark.parametrize("method", METHODS)
def test_analysis_changes_no_bit_and_its_parts_add_up(arrays, method):
    options = {"method": method, "model": "convnet", "augment": True, "train_per_class": 8}
    weights = []
    for analyze in (False, True):
        run = experiment(arrays, analyze=analyze, **options)
        outcome = run.train(None, progress=False)
        weights.append(flat(run.stepper.strategy.model.state_dict().values()))
    assert torch.equal(*weights)
    own = outcome["analysis"]
    parts = own["igg"] + own["cgg"] + own["empirical_forgetting"]
    assert own["expected_forgetting"] == pytest.approx(parts, abs=1e-12)
    moves_old_tasks = method not in (*FROZEN, "hide", "ease", "clser")
    assert (own["cga"] != 0) == moves_old_tasks
    assert own["empirical_forgetting"] != 0


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9}, {"refresh": "diagonal"}, {"analyze_every": 4}], ids=str
)
def test_with_small_steps_the_alignment_predicts_the_forgetting(arrays, options):
    shared = {"method": "finetune", "tasks": 3, "epochs": 1, "lr": 1e-3, "batch_size": 8}
    own = cltrain.run(dataset=arrays, analyze=True, **shared | options)["analysis"]
    assert own["empirical_forgetting"] == pytest.approx(-own["cga"], rel=0.1)
    assert abs(own["empirical_forgetting"]) > 0.01


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [1] * 6),
        ("intra-task", [1, 1 / 2, 1 / 3] * 2),
        ("continuous", [1 / step for step in range(1, 7)]),
        ("cosine", [1, 0.75, 0.25] * 2),
    ],
)
def test_a_budget_of_steps_and_their_rates_whatever_the_tasks_size(arrays, schedule, factors):
    run, rates = (
        experiment(
            arrays, method="finetune", tasks="1,5", batch_size=32, steps=3, schedule=schedule
        ),
        [],
    )
    optimizer = run.stepper.optimizer
    optimizer.step = lambda: rates.append(optimizer.param_groups[0]["lr"])
    assert run.train(None, progress=False)["steps"] == 6
    assert rates == pytest.approx([0.03 * factor for factor in factors])


def test_each_sample_trains_its_own_tasks_head(arrays):
    strategy, samples = trained(arrays, method="er", heads="per-task")
    step = Objective(strategy).draw(samples.inputs, samples.labels)
    ((inputs, labels, *_),) = step.batches.values()
    own = strategy.model(inputs).view(-1, 3, 2)[torch.arange(len(labels)), labels // 2]
    assert len((labels // 2).unique()) > 1
    assert (
        relative_error(Objective(strategy).loss(step).total, F.cross_entropy(own, labels % 2))
        < 1e-6
    )


def test_ewcs_fisher_is_of_the_tasks_own_head(arrays):
    run = experiment(arrays, method="ewc", heads="per-task")
    run.train_task(run.tasks[0])
    fisher = run.stepper.strategy.state_dict()["penalty"]["curvature"]["fisher"]["5.bias"]
    assert (fisher > 0).tolist() == [True, True, False, False, False, False]


def test_forward_transfer_compares_with_the_untrained_model(arrays):
    outcome = cltrain.run(dataset=arrays, method="er", tasks=3, epochs=1)
    before, untrained = (outcome[f"accuracy_{key}"]["class_il"] for key in ("before", "untrained"))
    assert before[0] == untrained[0]
    assert before[1:] == [0, 0]  # the classes so far have won every sample
    assert outcome["metrics"]["class_il"]["forward_transfer"] == -sum(untrained[1:]) / 2
    by_means = cltrain.run(dataset=arrays, method="ncm", tasks=3, epochs=1)
    assert by_means["metrics"]["task_il"]["forward_transfer"] is None


def test_alexnet(arrays):
    options = {"model": "alexnet", "method": "gpm", "tasks": 1, "steps": 1, "batch_size": 2}
    with pytest.raises(cltrain.InputError, match="give --image-size 32"):
        experiment(arrays, **options)
    model = experiment(arrays, **options, image_size=32, test_per_class=1).stepper.strategy.model
    assert [tuple(p.shape) for p in model.parameters()][::2] == [
        (64, 1, 4, 4), (128, 64, 3, 3), (256, 128, 2, 2), (2048, 1024), (2048, 2048), (6, 2048)
    ]  # fmt: skip


def in_last_task(arrays, **options):
    """The step's plain gradient, each constraint's, and the one that the method leaves."""
    run = experiment(arrays, buffer_size=30, **options)
    for task in run.tasks[:2]:
        run.train_task(task)
    strategy, samples = run.stepper.strategy, run.tasks[2].train[::10]
    run.stepper.begin_task(run.tasks[2])
    for _ in range(3):
        run.stepper.step(samples.inputs, samples.labels)
    step, params = (
        Objective(strategy).draw(samples.inputs, samples.labels),
        list(strategy.model.parameters()),
    )
    losses = (
        F.cross_entropy(strategy.model(b.inputs), b.labels)
        for b in [*step.batches.values(), *step.constraints]
    )
    own, *stored = (flat(torch.autograd.grad(loss, params)) for loss in losses)
    run.stepper.backward(step)
    return step, own, torch.stack(stored), flat(param.grad for param in params)


def test_agem_removes_the_part_that_opposes_the_replayed_gradient(arrays):
    _, own, (replayed,), turned = in_last_task(arrays, method="agem")
    assert own @ replayed < 0
    assert relative_error(turned, own - own @ replayed / (replayed @ replayed) * replayed) < 1e-5


def test_gem_solves_its_dual_with_one_constraint_for_each_past_task(arrays):
    step, own, stored, turned = in_last_task(arrays, method="gem", **{"method.margin": 0.1})
    assert [(batch.labels // 2).tolist() for batch in step.constraints] == [[0] * 10, [1] * 10]
    assert (stored @ own).min() < 0
    weights = dual_solution((stored @ stored.T).numpy(), (stored @ own).numpy(), 0.1)
    assert relative_error(turned, own + torch.from_numpy(weights) @ stored) < 1e-5
    assert (stored @ turned).min() > -0.01


@given(tasks=st.integers(1, 4), width=st.integers(1, 6), margin=st.sampled_from([0, 0.5]))
def test_the_dual_solution_is_the_best_of_all_active_sets(tasks, width, margin):
    rows, own = torch.randn(tasks, width).double().numpy(), torch.randn(width).double().numpy()
    matrix, linear, feasible = rows @ rows.T + 1e-3 * np.eye(tasks), rows @ own, []
    for free in map(np.array, itertools.product([False, True], repeat=tasks)):
        point = np.full(tasks, float(margin))
        point[free] -= np.linalg.solve(matrix[free][:, free], (linear + matrix @ point)[free])
        feasible += [point] if (point >= margin).all() else []
    best = min(feasible, key=lambda point: point @ matrix @ point / 2 + linear @ point)
    assert dual_solution(rows @ rows.T, linear, margin) == pytest.approx(best, abs=1e-6)


@pytest.mark.parametrize("model", ["mlp", "convnet"])
def test_gpm_at_full_energy_keeps_a_past_tasks_logits_and_still_learns(arrays, model):
    options = {"model": model, "train_per_class": 4, "epochs": 20, "momentum": 0.5}
    shifts = {}
    for method, own in (("gpm", {"method.energy": 1}), ("finetune", {"heads": "per-task"})):
        run, logits = experiment(arrays, method=method, **options | own), []
        for task in run.tasks[:2]:
            run.train_task(task)
            logits.append(
                [next(run.stepper.strategy.outputs(t.train, 99)).logits for t in run.tasks[:2]]
            )
        shifts[method] = relative_error(logits[1][0][:, :2], logits[0][0][:, :2])
        assert torch.equal(logits[1][1][:, 2:4].argmax(1) + 2, run.tasks[1].train.labels)
    assert shifts["gpm"] < 1e-3 < 0.05 < shifts["finetune"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gem", "buffer_size": 2}, "raise --buffer-size to 3"),
        ({"method": "gpm", "optimizer": "adam"}, "gpm needs --optimizer sgd"),
        ({"method": "icarl", "heads": "per-task"}, "trains no softmax"),
    ],
)
def test_what_cannot_work_is_named(arrays, options, message):
    with pytest.raises(cltrain.InputError, match=message):
        cltrain.run(dataset=arrays, tasks=3, **options)
