"""The replay, regularising and frozen-feature baselines, each against its formula."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import cltrain
from cltrain.methods.bic import fitted_correction
from cltrain.methods.fecam import shrunk_correlation
from cltrain.methods.gdumb import greedy_balance
from cltrain.models import build
from cltrain.models.network import Outputs
from tests.cltrain.experiments import experiment, in_second_task, learn
from tests.helpers import flat, relative_error


def test_erace_leaves_absent_classes_out_of_the_new_samples_softmax(arrays):
    run, step = in_second_task(arrays, method="erace")
    head, (new, replayed) = run.strategy.network.head, step.batches.values()

    def logits(batch):
        return 10 * F.normalize(run.strategy.model[:-1](batch.inputs)) @ F.normalize(head.weight).T

    incoming = F.cross_entropy(logits(new)[:, 2:], new.labels - 2)
    expected = incoming + F.cross_entropy(logits(replayed), replayed.labels)
    assert relative_error(run.stepper.objective.loss(step).total, expected) < 1e-5
    main = run.stepper.objective.loss(step._replace(terms=step.terms[:1])).total
    assert torch.autograd.grad(main, head.weight)[0].any(1).tolist() == [False] * 2 + [True] * 4


@pytest.mark.parametrize("more", [{}, {"refresh": "diagonal", "refresh.lr": 0}], ids=str)
def test_with_small_steps_the_paths_of_si_add_up_to_the_fall_of_the_loss(arrays, more):
    run = experiment(arrays, method="si", batch_size=80, epochs=20, lr=1e-3, **more)
    strategy, samples = run.strategy, run.tasks[0].train

    def loss():
        return F.cross_entropy(strategy.model(samples.inputs / 255), samples.labels).item()

    before, start = loss(), flat(strategy.trained)
    learn(run, 1)
    path, now = flat(strategy.path), flat(strategy.trained)
    assert path.sum().item() == pytest.approx(before - loss(), rel=0.02)
    assert relative_error(flat(strategy.importance), path / ((now - start) ** 2 + 0.9)) < 1e-5


@pytest.mark.parametrize("method", ["si", "mas"])
def test_the_penalty_has_the_gradient_of_its_formula(arrays, method):
    run, step = in_second_task(arrays, method=method, **{"method.strength": 3})
    strategy = run.strategy
    for param in strategy.trained:
        param.detach().add_(torch.randn_like(param))
    parts = flat(strategy.trained), flat(strategy.anchors), flat(strategy.importance)
    value = strategy.adjust_gradients(step, 1.0)
    assert relative_error(value, 3 * (parts[2] * (parts[0] - parts[1]) ** 2).sum()) < 1e-4
    grads = flat(param.grad for param in strategy.trained)
    assert relative_error(grads, 6 * parts[2] * (parts[0] - parts[1])) < 1e-5


def test_mas_averages_each_samples_absolute_gradient_and_then_the_tasks(arrays):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 6, bias=False))
    run = experiment(arrays, model, method="mas", **{"method.samples": 1000})
    expected = []
    for task in run.tasks[:2]:
        run.train_task(task)
        inputs = task.train.inputs.flatten(1) / 255
        expected.append(2 * model(inputs).abs().T @ inputs / len(inputs))
    assert relative_error(run.strategy.importance[0], sum(expected) / 2) < 1e-5


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.permutations([0] * 20 + [1] * 30 + [2] * 25), st.integers(1, 60))
def test_gdumbs_memory_is_full_and_level(labels, room):
    kept = greedy_balance(labels, room, torch.Generator().manual_seed(0))
    assert len(set(kept)) == room
    assert np.bincount([labels[place] for place in kept], minlength=3).min() >= room // 3


def test_gdumb_starts_afresh_on_its_memory_and_weighs_cutmix_by_area(arrays):
    run, step = in_second_task(arrays, method="gdumb", buffer_size=20, **{"method.cutmix": 1})
    strategy, (batch,) = run.strategy, step.batches.values()
    assert torch.equal(flat(strategy.model.parameters()), flat(strategy.first_weights.values()))
    assert strategy.training_samples(run.tasks[1]).labels.bincount().tolist() == [5] * 4
    share = (
        (batch.inputs != step.stored.inputs / 255)
        .logical_and((batch.inputs - step.stored.inputs / 255).abs() > 1e-6)
        .any(0)
        .float()
        .mean()
    )
    assert 0 < share == batch.drawn
    targets = F.one_hot(batch.labels, 6).float()
    expected = F.cross_entropy(
        strategy.model(batch.inputs), targets.lerp(targets.roll(1, 0), share)
    )
    assert relative_error(run.stepper.objective.loss(step).total, expected) < 1e-5


@pytest.mark.parametrize("method", ["bic", "wa"])
def test_distillation_weighs_as_the_share_of_old_classes(arrays, method):
    run, step = in_second_task(arrays, method=method, tasks=(4, 2), buffer_size=40)
    (batch,), model = step.batches.values(), run.strategy.model
    model[-1].weight.detach().mul_(0.5)
    logits, taught = model(batch.inputs), (batch.teacher.logits[:, :4] / 2).softmax(1)
    distillation = -(taught * (logits[:, :4] / 2).log_softmax(1)).sum(1).mean()
    expected = F.cross_entropy(logits, batch.labels) / 3 + 2 / 3 * distillation
    assert relative_error(run.stepper.objective.loss(step).total, expected) < 1e-5


@pytest.mark.parametrize(
    ("length", "only_shrinks", "expected"), [(3, True, 1), (0.5, True, 0.5), (0.5, False, 1)]
)
def test_weight_aligning_scales_new_rows_to_the_old_mean_norm(
    arrays, length, only_shrinks, expected
):
    run, _ = in_second_task(arrays, method="wa", **{"method.only_shrinks": only_shrinks})
    weight = run.strategy.network.head.weight.detach()
    weight[2:4] = length * weight[:2]
    run.strategy.end_task(run.tasks[1])
    assert relative_error(weight[2:4], expected * weight[:2]) < 1e-5


def test_bic_holds_out_as_many_of_each_class_and_finds_a_known_bias(arrays):
    run, _ = in_second_task(arrays, method="bic", buffer_size=60)
    kept, held = run.strategy.split(run.tasks[1])
    assert held.labels.bincount().tolist() == [3] * 4
    assert kept.labels.bincount().tolist() == [27, 27, 37, 37]
    logits = 2 * torch.randn(20_000, 4, dtype=torch.float64)
    labels = logits.softmax(1).multinomial(1)[:, 0]
    logits[:, 2:] = (logits[:, 2:] + 1) / 0.5
    assert fitted_correction(logits, labels, 2).tolist() == pytest.approx([0.5, -1], abs=0.06)


def test_bic_bounds_its_scale_and_fits_the_shift_to_the_bound():
    logits = 2 * torch.randn(2_000, 4, dtype=torch.float64)
    labels = logits.softmax(1).multinomial(1)[:, 0]
    logits[:, 2:] = logits[:, 2:] / 30 + 1
    scale, shift = fitted_correction(logits, labels, 2).tolist()
    assert scale == pytest.approx(2)
    logits[:, 2:] = logits[:, 2:] * scale + shift
    # At the best shift, the new classes get as much probability as they have samples.
    share = logits.softmax(1)[:, 2:].sum(1).mean().item()
    assert share == pytest.approx((labels >= 2).double().mean().item(), abs=0.01)


def test_fecam_scores_by_each_classs_shrunk_correlations(arrays):
    run = experiment(arrays, method="fecam")
    learn(run, 3)
    strategy, samples = run.strategy, run.tasks[1].train
    features = strategy.features(samples).double()
    members = features[samples.labels == 2]
    covariance, identity = members.sqrt().T.cov(), torch.eye(100)
    for _ in range(2):
        others = covariance[(identity == 0) & (covariance != 0)].mean()
        covariance = covariance + torch.where(identity > 0, covariance.diagonal().mean(), others)
    correlation = covariance / covariance.diagonal().outer(covariance.diagonal()).sqrt()
    offsets = F.normalize(features.sqrt()) - F.normalize(members.mean(0, keepdim=True).sqrt())
    expected = -(offsets * torch.linalg.solve(correlation, offsets.T).T).sum(1)
    scores = strategy.scores(Outputs(None, features.float()))
    assert relative_error(scores[:, 2], expected) < 1e-4
    assert torch.allclose(shrunk_correlation(torch.zeros(3, 3).double()), torch.eye(3).double())


def test_slcas_refit_changes_the_predictions_and_not_the_training(arrays):
    options = {"method": "slca", "method.warm_start": False, "clip_norm": None}
    runs = [experiment(arrays, **options, **{"method.align_epochs": n}) for n in (0, 20)]
    plain, aligned = (run.train(None, progress=False)["summary"]["class_il"] for run in runs)
    assert torch.equal(*(flat(run.strategy.model.parameters()) for run in runs))
    assert aligned > plain + 20
    assert [group["lr"] for group in runs[0].stepper.optimizer.param_groups] == [0.01, 1e-4]
    strategy = runs[1].strategy
    features, labels = strategy.drawn(torch.full((6,), 0.9))
    assert relative_error(features[labels == 4].mean(0), 0.9 * strategy.moments.means[4]) < 0.03
    spread = features[labels == 4].var(0).sum()
    assert relative_error(spread, strategy.moments.covariance(4).trace() + 0.01) < 0.1


def test_inflora_changes_keys_and_values_only_outside_the_old_inputs(arrays):
    run, _ = in_second_task(arrays, method="inflora", train_per_class=8, **{"method.rank": 3})
    layer, basis = run.strategy.layers[1], run.strategy.bases[1]
    before = layer.base.weight.clone()
    assert torch.allclose(layer.down @ layer.down.T, torch.eye(3) / 3, atol=1e-5)
    run.steps_in_task = 0
    run.train_task(run.tasks[1])
    change, width = layer.base.weight - before, layer.base.in_features
    assert not change[:width].any()
    assert len(basis)
    assert (change @ basis.T).norm() < 1e-3 * change.norm()


@pytest.mark.parametrize("adapter", ["adaptformer", "ssf"])
def test_a_new_adapter_changes_no_feature_and_trains_on_the_first_task_alone(
    arrays, tmp_path, adapter
):
    options = {"method": "ranpac", "model": "test_vit", "weights": "random", "image_size": 32}
    options |= {"train_per_class": 8, "method.width": 50}
    plain, run = (experiment(arrays, **options, **{"method.adapter": a}) for a in (None, adapter))
    features, frozen = (
        run.strategy.network.example_features,
        plain.strategy.network.example_features(),
    )
    assert relative_error(features(), frozen) < 1e-6
    learn(run, 1)
    adapted = features()
    assert relative_error(adapted, frozen) > 1e-4
    run.train_task(run.tasks[1])
    assert torch.equal(features(), adapted)
    results = cltrain.run(dataset=arrays, out=tmp_path, **options, **{"method.adapter": adapter})
    answers = np.array(cltrain.load(tmp_path).predict(arrays["x_test"]), dtype=int)
    assert 100 * np.mean(answers == arrays["y_test"]) == pytest.approx(
        results["summary"]["accuracy"]
    )


def test_resnet32_has_the_papers_size():
    model = build("resnet32", (3, 32, 32), 10)
    assert len(flat(model[:-1].parameters())) == 463_504
    assert model(torch.randn(2, 3, 30, 30)).shape == (2, 10)
