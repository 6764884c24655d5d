import json

import pytest
import timm
import torch
import torch.nn.functional as F

import clkernels as ck
import cltrain
from cltrain.features.passes import Passes
from cltrain.methods.ova import ClassStatistics
from cltrain.methods.shared.prompts import Prompted
from cltrain.strategy.resolving import resolve
from tests.cltrain.experiments import TINY_VIT, experiment, trained
from tests.helpers import flat, relative_error

QUICK = {"tasks": 3, "epochs": 4, "batch_size": 20, "lr": 0.02, "device": "cpu"}


def run(arrays, **options):
    return cltrain.run(dataset=arrays, **TINY_VIT | QUICK | options)


@pytest.mark.parametrize("method", ["l2p", "dualprompt", "coda"])
def test_ova_routes_better_and_leaves_the_prompts_as_they_were(arrays, method):
    plain, routed = (run(arrays, method=method, add=added) for added in ((), "ova"))
    assert routed["feature_shift"] == plain["feature_shift"]
    assert routed["accuracy"]["task_il"] == plain["accuracy"]["task_il"]
    assert plain["summary"]["task_il"] > 80
    assert sum(routed["routing"][-1]) > sum(plain["routing"][-1])


def test_koppas_keys_are_orthogonal_and_its_first_task_shifts_less_than_codas(arrays):
    options = QUICK | {"method.warm_start": False}
    koppa, coda = (experiment(arrays, method=method, **options) for method in ("koppa", "coda"))
    shifts = [each.train(None, progress=False)["feature_shift"] for each in (koppa, coda)]
    assert shifts[0][0] == [0]
    assert 0 < shifts[0][-1][0] < shifts[1][-1][0] / 2
    strategy = koppa.stepper.strategy
    basis = ck.extend_basis(None, strategy.queries(koppa.tasks[0].train), energy=0.975)
    later = F.normalize(strategy.pool.frozen_keys[:, 33:], dim=2)
    assert later.shape[1] == 66
    assert (later @ basis.T).norm(dim=2).max() < 1e-5


def test_koppas_keys_train_for_three_quarters_of_the_epochs(arrays):
    strategy, frozen = experiment(arrays, method="koppa").stepper.strategy, []
    for epoch in range(8):
        strategy.begin_epoch(epoch, 8)
        frozen.append(strategy.pool.keys_frozen)
    assert frozen == [False] * 6 + [True] * 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"projection": False},
        {"basis_update": "svd"},
        {"router": "ce"},
        {"router": "prototypes"},
        {"prototypes": 6, "balanced": False},
        {"refit": 30, "refit_on": "prototypes", "calibration": "softmax"},
        {"refit": 30, "prototypes": 0},
        {"router": "none", "calibration": "statistics"},
    ],
    ids=str,
)
def test_each_variant_of_koppa_remembers_and_predicts_per_sample(arrays, options):
    dotted = {f"method.{name}": value for name, value in options.items()}
    each = experiment(arrays, method="koppa", **QUICK | dotted)
    outcome, strategy = each.train(None, progress=False), each.stepper.strategy
    assert outcome["summary"]["class_il"] > 60
    assert set(outcome["backends"].values()) == {"cpu"}
    with torch.no_grad():
        (outputs,) = strategy.outputs(each.tasks[0].test + each.tasks[2].test, 64)
        alone = [strategy.predict(part, [range(6)])[0] for part in outputs.split(1)]
        assert torch.equal(torch.cat(alone), strategy.predict(outputs, [range(6)])[0])


@pytest.mark.parametrize("method", ["l2p", "dualprompt", "coda", "koppa"])
def test_a_task_trains_only_its_own_head_and_never_the_backbone(arrays, method):
    each = experiment(arrays, method=method)
    model, later, each.tasks = each.stepper.strategy.model, each.tasks[1], each.tasks[:1]
    backbone = flat(model.backbone.parameters())
    each.train(None, progress=False)
    head = model.head.weight.clone()
    each.tasks = [later]
    each.train_task(later)
    assert (model.head.weight != head).any(1).tolist() == [False, False, True, True, False, False]
    assert torch.equal(flat(model.backbone.parameters()), backbone)


@pytest.mark.parametrize(("augment", "training"), [(False, 240), (True, 4 * 240 + 240)])
def test_a_query_is_computed_once_for_each_distinct_input(arrays, monkeypatch, augment, training):
    counted, queries, stored = [], Prompted.queries, Passes.features
    monkeypatch.setattr(Passes, "features", lambda *a: counted.append(len(a[3])) or stored(*a))
    each = experiment(arrays, method="koppa", augment=augment, **QUICK)
    monkeypatch.setattr(Prompted, "queries", lambda m, x: counted.append(len(x)) or queries(m, x))
    each.train(None, progress=False)
    assert sum(counted) == training + 60


def test_dualprompt_knows_the_task_in_training_only(arrays):
    pool = trained(arrays, method="dualprompt")[0].pool
    queries = pool.keys.detach()
    assert torch.equal(pool.eval()(queries)[2], pool.own[:, 0])
    assert torch.equal(pool.train()(queries)[4], pool.own[2, 2].expand(3, -1, -1))
    assert list(pool(queries)) == [0, 1, 2, 3, 4]


def test_l2p_puts_the_best_prompts_halves_before_the_keys_and_the_values(arrays):
    pool = experiment(arrays, method="l2p").stepper.strategy.model.pool
    (prefix,) = pool(pool.keys[7:8].detach()).values()
    assert prefix.shape == (1, 100, 64)
    assert torch.equal(torch.cat([prefix[0, :10], prefix[0, 50:60]]), pool.prompts[7])


@pytest.mark.parametrize("width", [50, 500])
def test_ranpac_is_ridge_regression_on_all_tasks(arrays, width):
    each = experiment(arrays, method="ranpac", **{"method.width": width, "method.ridge": 3.0})
    assert each.train(None, progress=False)["summary"]["class_il"] > 95
    strategy, every = (
        each.stepper.strategy,
        sum((t.train for t in each.tasks[1:]), each.tasks[0].train),
    )
    rows, targets = strategy.expanded(strategy.features(every)).double(), F.one_hot(every.labels)
    expected = torch.linalg.solve(rows.T @ rows + 3 * torch.eye(width), rows.T @ targets.double())
    assert relative_error(strategy.readout, expected) < 1e-4
    assert len(strategy.ridge.rows) == (240 if width > 240 else 0)


def test_class_statistics_are_those_of_the_features():
    labels, statistics = torch.arange(4000) // 1000, ClassStatistics(3, 0.25)
    features = F.normalize(3 * torch.randn(4, 3)[labels] + torch.randn(4000, 3))
    for start in (0, 2):
        rows = (labels >= start) & (labels < start + 2)
        statistics.update(features[rows], labels[rows])
    means = features.view(4, 1000, 3).mean(1)
    covariance = (features - means[labels]).T.cov(correction=0)
    covariance = 0.75 * covariance + 0.25 * covariance.trace() / 3 * torch.eye(3)
    drawn, classes = statistics.sample(50_000, torch.Generator())
    assert relative_error((drawn - means[classes]).T.cov(), covariance) < 0.03
    densities = torch.distributions.MultivariateNormal(means, covariance).log_prob(
        features[:, None]
    )
    assert relative_error(statistics.logits(features).softmax(1), densities.softmax(1)) < 1e-4


def test_a_users_own_vit_needs_no_head(arrays):
    vit = timm.create_model("test_vit", img_size=8, patch_size=4, in_chans=1, num_classes=1)
    outcome = cltrain.run(model=vit, dataset=arrays, method="koppa", **QUICK)
    assert outcome["summary"]["task_il"] > 90


def test_the_prompt_methods_default_to_adam_under_a_flag():
    config = resolve({"method": "KOPPA", "lr": 0.5}).config
    assert (config.optimizer, config.schedule, config.lr) == ("adam", "cosine", 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"model": "convnet", "weights": "pretrained"},
            "vision transformer, and .*Sequential is none",
        ),
        ({"weight_decay": 1e-4}, "would shrink the classifier"),
        ({"model": "test_resnet"}, "ResNet is none"),
        ({"method_options": {"components": 2}}, "2 components is too small for 3 tasks"),
        ({"method_options": {"layers": 7}}, "into 7 blocks, of only 6"),
        ({"method_options": {"length": 3}}, "--method.length must be even"),
        ({"method_options": {"router": "prototypes", "prototypes": 1}}, "raise prototypes"),
        ({"add": "ova"}, "--add ova does not go with koppa: choose a --method of coda, dualprompt"),
        ({"method": "l2p", "method_options": {"components": 3}}, "cannot choose 5 prompts"),
    ],
)
def test_what_cannot_work_is_named(arrays, options, message):
    with pytest.raises(cltrain.InputError, match=message):
        run(arrays, **{"method": "koppa", "epochs": 1} | options)


def test_a_basis_that_fills_the_space_is_named_and_the_results_so_far_are_kept(arrays, tmp_path):
    vit = timm.create_model("test_vit", img_size=8, patch_size=4, in_chans=1, embed_dim=8)
    torch.nn.init.normal_(vit.norm.bias)
    with pytest.raises(cltrain.InputError, match=r"task 2 cannot start.*fills all 8.*energy"):
        run(
            arrays,
            model=vit,
            weights="pretrained",
            image_size=8,
            method="koppa",
            method_options={"energy": 1},
            out=tmp_path,
        )
    assert len(json.loads((tmp_path / "results.json").read_bytes())["accuracy"]["class_il"]) == 1
