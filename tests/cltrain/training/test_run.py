import copy
import json

import pytest
import torch
from torch import nn

import cltrain
from tests.cltrain.experiments import METHODS, suited
from tests.helpers import flat

QUICK = {"tasks": 3, "epochs": 3, "batch_size": 8, "lr": 0.05, "device": "cpu"}


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 6))


def weights_after(arrays, model, **options):
    model = copy.deepcopy(model)
    cltrain.run(model=model, dataset=arrays, **QUICK | options)
    return flat(model.state_dict().values())


def test_replay_remembers_what_fine_tuning_forgets(arrays):
    def summary(method):
        return cltrain.run(dataset=arrays, method=method, **QUICK)["summary"]

    assert summary("finetune")["class_il"] < 50
    for method in ("joint", "er", "derpp"):
        assert summary(method)["class_il"] > 90, method


@pytest.mark.parametrize("seed", [0, 3, 5])
def test_bic_goes_on_learning_after_held_out_samples_that_are_separable(arrays, seed):
    outcome = cltrain.run(dataset=arrays, method="bic", seed=seed, **QUICK)
    assert outcome["summary"]["class_il"] > 90


@pytest.mark.parametrize(("preset", "curvature"), [("paper", "kfac"), ("official", "diagonal")])
@pytest.mark.parametrize("method", METHODS)
def test_refresh_wraps_every_method_on_the_native_kernels(arrays, method, preset, curvature):
    options = (
        QUICK | {"method": method} | ({"lr": 3e-3} if method in ("vcl", "pass") else {})
    )  # Adam
    if METHODS[method].own_head:
        options["train_per_class"] = 12
    outcome = cltrain.run(
        dataset=arrays,
        refresh=curvature,
        refresh_options={"preset": preset, "fisher_samples": 8},
        **suited(options),
    )
    assert set(outcome["backends"].values()) <= {"cpu"}
    assert ("fisher_ascent_" in outcome["backends"]) == (method != "ranpac")  # it takes no step
    assert outcome["accuracy"]["task_il"][0][0] > 90


def test_refresh_changes_nothing_but_the_step(arrays):
    model = nn.Sequential(nn.BatchNorm2d(1), network())
    plain = weights_after(arrays, model, method="derpp", augment=True)
    still, moving = (
        weights_after(arrays, model, refresh="diagonal", refresh_options={"lr": lr}, augment=True)
        for lr in (0, 0.03)
    )
    assert torch.equal(still, plain)
    assert not torch.equal(moving, plain)


def test_a_seed_fixes_the_run_and_leaves_the_callers_state(arrays):
    model, before = network(), torch.get_rng_state()
    first, again = (weights_after(arrays, model, eval_batch_size=size) for size in (1, 64))
    assert torch.equal(first, again)
    assert not torch.equal(first, weights_after(arrays, model, seed=1))
    assert torch.equal(torch.get_rng_state(), before)


def test_the_saved_config_repeats_the_run(tmp_path):
    outcome = cltrain.run(train_per_class=20, test_per_class=5, tasks="3,2,5", out=tmp_path)
    assert json.loads((tmp_path / "results.json").read_bytes()) == outcome
    assert [len(names) for names in outcome["classes"]] == [3, 2, 5]
    assert [len(row) for row in outcome["accuracy"]["class_il"]] == [1, 2, 3]
    assert cltrain.run(**outcome["config"])["accuracy"] == outcome["accuracy"]
    with pytest.raises(cltrain.InputError, match="already holds results"):
        cltrain.run(out=tmp_path)


@pytest.mark.parametrize("model", ["convnet", "slim-resnet18", "resnet18"])
def test_the_convolutional_models_train(arrays, model):
    small = {"tasks": 2, "epochs": 1, "train_per_class": 2, "test_per_class": 1}
    assert cltrain.run(dataset=arrays, model=model, **small)["status"] == "finished"


def test_float_tensors_reach_the_users_model_as_they_are():
    inputs, labels, seen = torch.randn(12, 5, 7), torch.arange(12) % 2, set()
    model = nn.Sequential(nn.Flatten(), nn.Linear(35, 2))
    model.register_forward_pre_hook(lambda _, args: seen.add(args[0].shape[1:]))
    outcome = cltrain.run(model=model, dataset=(inputs, labels, inputs, labels), tasks=1)
    assert seen == {(5, 7)}
    assert outcome["summary"]["forgetting"] is None


def test_a_diverging_run_keeps_the_tasks_that_finished(arrays, tmp_path):
    inputs = {key: arrays[key].reshape(-1, 64) / 255 for key in ("x_train", "x_test")}
    inputs["x_train"][arrays["y_train"] >= 2] *= 1e30
    with pytest.raises(cltrain.DivergedError, match=r"step \d of task 2.*lower --lr") as caught:
        cltrain.run(dataset=arrays | inputs, out=tmp_path, **QUICK)
    stored = json.loads((tmp_path / "results.json").read_bytes())
    assert stored == caught.value.results
    assert (stored["status"], len(stored["accuracy"]["class_il"])) == ("diverged", 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "derp"}, "Did you mean 'derpp'"),
        ({"method": "er", "method_options": {"alpha": 1}}, "unknown option 'method.alpha'"),
        ({"refresh_options": {"damping": 0}}, "--refresh.damping must be positive"),
        ({"method": "er", "refresh_options": {"lr": 1}}, "no effect without --refresh"),
        ({"epoch": 1}, "Did you mean 'epochs'"),
        ({"epochs": 1.5}, "--epochs must be a whole number"),
        ({"lr": float("nan")}, "--lr must be a finite number"),
        ({"tasks": 7}, "7 tasks are more than the data's 6 classes"),
        ({"tasks": [2, 2]}, "adds up to 4 classes"),
        ({"device": "gpu"}, "--device gpu cannot be used"),
    ],
)
def test_bad_options_are_named_before_any_weight_changes(arrays, options, message):
    model = network()
    before = flat(model.parameters())
    with pytest.raises(cltrain.InputError, match=message):
        cltrain.run(model=model, dataset=arrays, **options)
    assert torch.equal(flat(model.parameters()), before)


@pytest.mark.parametrize(
    ("width", "classes", "message"), [(9, 6, "cannot take a batch"), (64, 5, "6 classes")]
)
def test_a_model_that_does_not_fit(arrays, width, classes, message):
    with pytest.raises(cltrain.InputError, match=message):
        cltrain.run(model=nn.Sequential(nn.Flatten(), nn.Linear(width, classes)), dataset=arrays)
