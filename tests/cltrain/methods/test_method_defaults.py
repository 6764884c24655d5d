"""Each method works with no option, and a stored run keeps the behaviour that it had."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cltrain
from cltrain.methods.shared.means import mean_directions
from cltrain.options import defaults
from cltrain.options.presets import PRESETS
from cltrain.store import upgrade
from cltrain.strategy.resolving import resolve
from cltrain.training import resuming
from tests.cltrain.experiments import METHODS, experiment, in_second_task, learn, of_classes
from tests.helpers import flat, relative_error

DINO = {"model": "facebook/dinov2-small"}
ADAPTING = "l2p", "dualprompt", "coda", "koppa", "hide", "inflora", "slca"
SWITCHES = [
    (name, field.name)
    for name, kind in METHODS.items()
    for field in dataclasses.fields(kind.Options)
    if field.default is True and f"method.{field.name}" in upgrade.LATER_OPTIONS
]


@pytest.mark.parametrize("method", ["mas", "si", "ewc", "prd"])
def test_a_method_tells_apart_each_tasks_classes_of_the_built_in_sample(method):
    assert cltrain.run(method=method, device="cpu")["summary"]["task_il"] > 85


@pytest.mark.parametrize("strength", [1e4, 1e12, 1e28])
@pytest.mark.parametrize(
    "options",
    [
        {"method": "mas"},
        {"method": "si"},
        {"method": "ewc"},
        {"method": "ewc", "method.curvature": "kfac"},
        {"method": "ewc", "refresh": "diagonal"},
        {"method": "ewc", "lr": 1e-4, "backbone_lr": 0.03},
        {"method": "si", "momentum": 0.9, "nesterov": True, "lr": 0.003, "schedule": "cosine"},
        {"method": "mas", "optimizer": "adam", "lr": 1e-3},
    ],
    ids=str,
)
def test_a_penalty_of_any_strength_keeps_the_weights_near(arrays, options, strength):
    run = experiment(arrays, epochs=3, **options, **{"method.strength": strength})
    start = flat(run.strategy.model.parameters())
    learn(run, 3)
    assert (flat(run.strategy.model.parameters()) - start).norm() < start.norm() / 2


def test_the_plain_step_diverges_where_the_implicit_one_resumes_to_the_same_bits(arrays):
    options = {"method": "mas", "method.strength": 1e6}
    with pytest.raises(cltrain.DivergedError):
        learn(experiment(arrays, **options, **{"method.stable": False}), 2)
    (run, step), resumed = in_second_task(arrays, **options), experiment(arrays, **options)
    resumed.stepper.load_state_dict(run.stepper.state_dict())
    for each in (run, resumed):
        each.stepper.backward(step)
    grads = (flat(p.grad for p in each.strategy.model.parameters()) for each in (run, resumed))
    assert torch.equal(*grads)


@pytest.mark.parametrize(("method", "switch"), SWITCHES)
def test_a_switch_is_on_for_a_new_run_and_off_for_one_that_was_stored_before_it(method, switch):
    settings = resolve({"method": method})
    assert getattr(settings.method, switch) is True
    stored = resuming.stored_options(settings, settings)
    assert getattr(resuming.settings_from(stored, {}, None).method, switch) is True
    for options in (stored["asked"], stored["resolved"]):
        del options[f"method.{switch}"]
    assert getattr(resuming.settings_from(stored, {}, None).method, switch) is False


@pytest.mark.parametrize("method", ADAPTING)
def test_a_warm_head_starts_as_the_nearest_mean_and_the_presets_head_does_not(arrays, method):
    run = experiment(arrays, method=method, train_per_class=6)
    learn(run, 1)
    strategy, samples = run.strategy, run.tasks[1].train
    head = strategy.network.head
    old = head.weight[:2].clone()
    features = getattr(strategy, "queries", strategy.features)(samples)
    run.stepper.begin_task(run.tasks[1])
    assert relative_error(head.weight[2:4], mean_directions(features, samples.labels, 4)[2:]) < 1e-5
    assert not head.bias[2:4].any()
    assert torch.equal(head.weight[:2], old)
    for name in (name for name, preset in PRESETS.items() if preset["method"] == method):
        assert not resolve({"preset": name}).method.warm_start


def test_dualprompts_new_key_points_at_its_task_and_its_prompt_goes_on_from_the_last(arrays):
    run, _ = in_second_task(arrays, method="dualprompt", train_per_class=8)
    pool, queries = run.strategy.pool, run.strategy.queries(run.tasks[1].train)
    assert F.cosine_similarity(pool.keys[1], F.normalize(queries).mean(0), 0) > 0.9999
    assert torch.equal(pool.own[1], pool.own[0])
    assert pool.shared.abs().max() < 0.1


def test_prds_prototypes_end_at_their_means(arrays):
    run = experiment(arrays, method="prd")
    learn(run, 2)
    samples = run.tasks[1].train
    means = mean_directions(run.strategy.features(samples), samples.labels, 4)
    assert relative_error(run.strategy.vertices()[2:4], means[2:]) < 1e-5


@pytest.mark.parametrize("method", ["wa", "bic"])
def test_a_continued_run_gives_its_new_classes_rows_as_a_whole_run_does(arrays, tmp_path, method):
    options = {"method": method, "epochs": 1, "lr": 1e-6, "method.fresh_rows": True}
    cltrain.run(dataset=of_classes(arrays, [0, 1, 2]), tasks=1, out=tmp_path / "a", **options)
    cltrain.load(tmp_path / "a").learn(of_classes(arrays, [3, 4, 5]), out=tmp_path / "b")
    cltrain.run(dataset=arrays, tasks=2, out=tmp_path / "c", **options)
    for folder in "bc":
        norms = cltrain.load(tmp_path / folder).model[-1].weight[3:].norm(dim=1)
        np.testing.assert_allclose(norms.detach(), 1, atol=0.25)


def test_slcas_old_rows_stay_under_momentum_and_weight_decay(arrays):
    run = experiment(arrays, method="slca", momentum=0.9, weight_decay=0.1)
    learn(run, 1)
    head = run.strategy.network.head
    before = flat(param[:2] for param in head.parameters())
    run.train_task(run.tasks[1])
    assert torch.equal(flat(param[:2] for param in head.parameters()), before)


@pytest.mark.parametrize("from_start", [True, False])
def test_erace_masks_and_replays_in_the_first_task(arrays, from_start):
    run = experiment(arrays, method="erace", tasks=(4, 2), **{"method.from_start": from_start})
    run.stepper.begin_task(run.tasks[0])
    samples = run.tasks[0].train
    samples = samples[(samples.labels == 1) | (samples.labels == 2)][:8]
    run.stepper.step(samples.inputs, samples.labels)
    step = run.stepper.objective.draw(samples.inputs, samples.labels)
    assert len(step.batches) == 1 + from_start
    main = run.stepper.objective.loss(step._replace(terms=step.terms[:1])).total
    assert torch.autograd.grad(main, run.strategy.network.head.weight)[0][0].any() != from_start


def stack(*last):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), *last, nn.Linear(16, 6))


def flattened_map():
    return nn.Sequential(nn.Conv2d(1, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 6))


@pytest.mark.parametrize(
    ("make", "is_early"),
    [
        (stack, True),
        (lambda: stack(nn.Dropout()), True),
        (lambda: stack(nn.Linear(16, 16)), False),
        (flattened_map, False),
    ],
)
def test_pronc_takes_the_features_before_a_relu_that_feeds_the_head(arrays, make, is_early):
    strategy = experiment(arrays, make(), method="pronc").strategy
    network, model = strategy.network, strategy.model.eval()
    expected = model[:2] if is_early else model[:-1]
    assert torch.equal(network.example_features(), expected(network.example))


@pytest.mark.parametrize("method", [name for name, kind in METHODS.items() if kind.own_head])
def test_a_method_for_vits_gets_one(method):
    config = resolve({"method": method}).config
    assert (config.model, config.image_size) == (defaults.VIT, 56)
    for other in ({"dataset": "cifar100"}, DINO):
        assert resolve({"method": method} | other).config.image_size is None


@pytest.mark.parametrize(
    ("options", "rate", "temperature"),
    [
        ({}, None, None),
        (DINO, 1e-5, 1e-6),
        (DINO | {"freeze": "false"}, 1e-5, 1e-6),
        (DINO | {"backbone_lr": "1e-4"}, 1e-4, 1e-6),
        (DINO | {"lr": 2e-5}, 1e-5, 1e-6),
        (DINO | {"lr": 2e-6}, 2e-6, 1e-6),
        (DINO | {"freeze": True}, None, 1e-6),
        (DINO | {"refresh.lr": 0.1, "refresh.temperature": 0}, 0.1, 0),
        (DINO | {"refresh.preset": "official"}, None, None),
    ],
    ids=str,
)
def test_refresh_moves_pretrained_weights_no_further_than_training_does(options, rate, temperature):
    refresh = resolve({"method": "er", "refresh": "diagonal"} | options).refresh
    assert (refresh.lr, refresh.temperature) == (rate, temperature)


def test_bics_preset_trains_all_tasks_alike():
    config = resolve({"preset": "cifar100-bic-2000"}).config
    assert (config.epochs, config.weight_decay) == (170, 2e-4)
    assert (config.first_epochs, config.first_weight_decay) == (None, None)


def test_vcl_starts_a_pretrained_backbone_with_little_noise(arrays):
    assert resolve({"method": "vcl"}).method.backbone_variance is None
    variance = resolve({"method": "vcl"} | DINO).method.backbone_variance
    run = experiment(arrays, stack(), method="vcl", **{"method.backbone_variance": variance})
    expected = torch.tensor([1e-8] * 65 * 16 + [1e-4] * 17 * 6)
    assert relative_error(run.strategy.log_variance(), expected.log()) < 1e-6
