"""The field's splits, recipes and augmentations, and accuracy at any time."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import cltrain
from cltrain.cli import main
from cltrain.data.augment import OF_TORCHVISION, Augmentation, Transform
from cltrain.data.dataset import Dataset
from cltrain.data.tasks import split
from cltrain.options.presets import PRESETS
from cltrain.options.run import Config
from cltrain.report import comparing, tables
from cltrain.strategy.resolving import resolve
from cltrain.training.optimizers import Schedule
from tests.cltrain.experiments import experiment, of_classes, trained
from tests.cltrain.store.test_resume import (
    ending,
    interrupting,  # noqa: F401
    until_finished,
)
from tests.cltrain.training import test_graphs
from tests.helpers import flat, relative_error


def tasks_of(classes, each, **options):
    """Each sample's only feature is its own row number."""
    parts = [np.arange(classes * count) for count in (each, 1)]
    arrays = (parts[0][:, None] * 1.0, parts[0] % classes, -1.0 - parts[1][:, None], parts[1])
    data = Dataset.from_arrays(
        dict(zip(["x_train", "y_train", "x_test", "y_test"], arrays, strict=True))
    )
    return split(data, Config(**options), torch.device("cpu"), options.get("seed", 0))


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"base_classes": 50, "increment": 10}, [50] + [10] * 5),
        ({"increment": 30}, [30, 30, 30, 10]),
    ],
)
def test_a_base_and_increments_in_pycils_order(options, sizes):
    tasks = tasks_of(100, 1, class_seed=1993, **options)
    assert [len(task.classes) for task in tasks] == sizes
    assert tasks[0].names[:5] == ["68", "56", "78", "8", "23"]


@pytest.mark.parametrize(
    ("order", "first"), [("ordered", [500, 477, 455]), ("shuffled", [21, 36, 13])]
)
def test_a_long_tail_has_the_published_counts(order, first):
    tasks = tasks_of(100, 500, imbalance=0.01, imbalance_order=order, class_seed=1993)
    counts = torch.cat([task.train.labels for task in tasks]).bincount()
    assert (counts[:3].tolist(), counts.min(), counts.sum()) == (first, 5, 10_847)
    assert sum(len(task.test) for task in tasks) == 100


def test_few_shots_leave_the_first_task_whole_and_report_both_parts(arrays):
    results = cltrain.run(dataset=arrays, method="slda", base_classes=4, increment=1, shots=3)
    assert results["train_samples"] == [160, 3, 3]
    (base, *later), summary = results["accuracy"]["class_il"][-1], results["summary"]
    assert summary["harmonic_mean"] == pytest.approx(2 / (1 / base + 1 / np.mean(later)))


def test_i_blurry_deals_as_the_authors_do():
    for task in tasks_of(10, 5000, scenario="blurry"):
        counts = sorted(task.train.labels.bincount().tolist())[-6:]
        assert (len(task.train), len(task.classes), len(task.test), counts[5]) == (
            10_000,
            6,
            2,
            5000,
        )
        assert counts[:5] == pytest.approx([100] * 4 + [4600], abs=35)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sampled_from(["blurry", "si-blurry"]), st.integers(0, 99), st.floats(0, 1), st.floats(0, 0.9)
)
def test_in_a_blurry_stream_every_sample_appears_once(scenario, seed, disjoint, blur):
    options = {"scenario": scenario, "class_seed": seed, "disjoint": disjoint, "blur": blur}
    tasks = tasks_of(12, 20, tasks=(3,), **options)
    assert sorted(flat(task.train.inputs for task in tasks).tolist()) == list(range(240))
    assert sum(len(task.test) for task in tasks) == 12
    for task in tasks:
        names = dict(zip(task.classes, task.names, strict=True))
        found = [int(names[label]) for label in task.train.labels.tolist()]
        assert found == (task.train.inputs[:, 0] % 12).tolist()


def test_accuracy_at_any_time_changes_no_weight_and_resumes(arrays, tmp_path, interrupting):  # noqa: F811
    options = {"dataset": arrays, "method": "er", "model": "convnet", "scenario": "blurry"}
    options |= {"tasks": 3, "batch_size": 8, "blur": 0.3}
    cltrain.run(out=tmp_path / "plain", **options)
    results = cltrain.run(out=tmp_path / "whole", eval_every=40, **options)
    models = (cltrain.load(tmp_path / name).model for name in ("plain", "whole"))
    assert torch.equal(*(flat(model.state_dict().values()) for model in models))
    curve = results["anytime"]
    assert [samples // 40 for samples in curve["samples"]] == [1, 2, 3, 4, 5, 6]
    assert curve["accuracy"][-1] == pytest.approx(results["summary"]["accuracy"])
    assert results["summary"]["auc"] == pytest.approx(np.mean(curve["accuracy"]))
    assert main(["report", str(tmp_path / "whole")]) == 0
    assert (tmp_path / "whole" / "report" / "anytime.png").exists()
    interrupting(7)
    assert until_finished(out=tmp_path / "broken", eval_every=40, **options) >= 3
    assert ending(tmp_path / "broken") == ending(tmp_path / "whole")


def test_a_class_counts_at_any_time_only_once_it_has_been_met(arrays):
    results = cltrain.run(dataset=arrays, method="er", batch_size=1, steps=1, eval_every=1, tasks=1)
    assert results["anytime"] == {
        "samples": [1],
        "accuracy": [100],
        "by_task": [[100 / 6]],
        "worst_case": [100 / 6],
    }


@pytest.mark.parametrize(
    ("options", "first", "rates"),
    [
        ({"milestones": (1, 2), "milestone_factor": 0.5}, False, [1, 1, 0.5, 0.5, 0.25, 0.25]),
        ({"warmup": 2}, False, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"first_epochs": 2, "first_lr": 3, "first_milestones": (1,)}, True, [3, 3, 0.3, 0.3]),
        ({"first_epochs": 2, "first_lr": 3, "accumulate": 2}, False, [1, 1, 1]),
        ({"schedule": "quarter-cosine"}, False, np.cos(0.2475 * math.pi * np.repeat([0, 1, 2], 2))),
    ],
)
def test_schedules(options, first, rates):
    schedule = Schedule(Config(lr=1, epochs=3, batch_size=4, **options), 8, first=first)
    assert [schedule.rate(step, step) for step in range(schedule.steps)] == pytest.approx(rates)


def test_restarts_are_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, 2, 0.01)
    ours = Schedule(Config(lr=1, epochs=127, batch_size=4, schedule="restarts"), 8, first=True)
    for step in range(ours.steps):
        assert ours.rate(step, step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize(
    ("options", "optimizer"),
    [
        ({"optimizer": "adamw"}, lambda p: torch.optim.AdamW(p, 0.03)),
        (
            {"momentum": 0.9, "nesterov": True},
            lambda p: torch.optim.SGD(p, 0.03, 0.9, nesterov=True),
        ),
    ],
    ids=["adamw", "nesterov"],
)
def test_clipped_and_accumulated_steps_are_those_of_a_plain_loop(arrays, options, optimizer):
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 6))

    ours, theirs = model(), model()
    options = options | {"clip_norm": 0.5, "accumulate": 3, "batch_size": 30, "epochs": 3}
    run = experiment(
        arrays, ours, method="finetune", first_weight_decay=0.2, weight_decay=0.1, **options
    )
    run.train(None, progress=False)
    optimizer = optimizer(theirs.parameters())
    for task in run.tasks:
        optimizer.param_groups[0]["weight_decay"] = 0.1 if task.index else 0.2
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(theirs(task.train.inputs / 255), task.train.labels).backward()
            assert nn.utils.clip_grad_norm_(theirs.parameters(), 0.5) > 0.5
            optimizer.step()
    assert relative_error(flat(ours.parameters()), flat(theirs.parameters())) < 1e-4


@pytest.mark.parametrize("preset", ["paper", "official"])
def test_refresh_over_accumulated_batches_is_refresh_over_one(arrays, preset):
    options = {"method": "ewc", "refresh": "diagonal", "refresh.preset": preset}
    models = (trained(arrays, batch_size=20 // n, accumulate=n, **options)[0].model for n in (1, 4))
    assert relative_error(*(flat(model.parameters()) for model in models)) < 1e-4


@pytest.mark.parametrize(
    "case",
    [
        {"method": "derpp", "accumulate": 2, "batch_size": 3, "clip_norm": 1, "precision": "fp16"},
        {"method": "er", "augment_policy": "contrastive", "optimizer": "adamw"},
    ],
    ids=["accumulated", "contrastive"],
)
def test_these_steps_can_be_captured(arrays, monkeypatch, case):
    test_graphs.test_replayed_steps_do_what_eager_ones_do(arrays, monkeypatch, case)


def test_a_memory_of_so_many_for_each_class_grows_with_the_run(arrays, tmp_path):
    np.savez(tmp_path / "old.npz", **of_classes(arrays, range(4)))
    cltrain.run(
        dataset=tmp_path / "old.npz", method="icarl", buffer_per_class=3, out=tmp_path / "a"
    )
    run = cltrain.load(tmp_path / "a")
    run.learn(of_classes(arrays, [4, 5]), out=tmp_path / "b")
    assert run._learner.strategy.memory.samples().labels.bincount().tolist() == [3] * 6


@pytest.mark.parametrize("policy", ["brightness", "resized-crop", "contrastive", *OF_TORCHVISION])
def test_a_policy_draws_for_each_image_from_the_runs_own_generator(policy):
    images = torch.randint(256, (1, 3, 16, 16), dtype=torch.uint8).repeat(8, 1, 1, 1)
    config, state = Config(augment_policy=policy, crop_padding=0), torch.get_rng_state()
    first, again, other = (
        Transform(images, config, s).augmented([images], [None]) for s in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert len(first.flatten(1).unique(dim=0)) > 3
    assert torch.equal(torch.get_rng_state(), state)


def test_resized_crops_have_torchvisions_areas():
    from torchvision.transforms import RandomResizedCrop

    ramps = torch.stack(torch.meshgrid(*[torch.arange(64.0)] * 2, indexing="ij")).expand(
        2000, -1, -1, -1
    )
    config = Config(augment_policy="resized-crop", crop_area=0.2)
    crops = Augmentation(config, ramps, torch.Generator().manual_seed(0))(ramps)
    sides = (crops[:, :, 48, 48] - crops[:, :, 16, 16]) / 32
    theirs = [
        RandomResizedCrop.get_params(ramps[0], (0.2, 1), (3 / 4, 4 / 3))[2:] for _ in range(2000)
    ]
    levels = torch.tensor([0.05, 0.5, 0.95])
    expected = (torch.tensor(theirs).prod(1) / 64**2).quantile(levels)
    assert torch.allclose(sides.prod(1).abs().quantile(levels), expected, atol=0.03)
    assert (sides[:, 1] < 0).float().mean() == pytest.approx(0.5, abs=0.04)


def test_a_resized_crop_may_change_the_brightness_as_torchvisions_jitter_does():
    grey = torch.full((2000, 3, 8, 8), 100, dtype=torch.uint8)
    config = Config(augment_policy="resized-crop-brightness", standardize=False)
    low, high = (
        (255 * Transform(grey, config, 0).augmented([grey], [None])).flatten(1).aminmax(dim=1)
    )
    assert torch.equal(low, high)  # No padded crop follows.
    assert (round(float(low.min())), round(float(low.max()))) == (75, 125)


def test_the_central_crop_and_given_statistics():
    images = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    config = Config(crop_share=0.75, mean=(0.5,), std=(0.25,), augment=False)
    transform = Transform(images, config, 0, size=12)
    expected = (images[..., 2:14, 2:14] / 255 - 0.5) * 4
    for inputs in (
        transform.plain(images),
        transform.traceable(images),
        transform.augmented([images], [None]),
    ):
        assert relative_error(inputs, expected) < 1e-5


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_resolves(preset):
    assert resolve({"preset": preset}).config.method == PRESETS[preset]["method"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base_classes": 2}, "needs an --increment"),
        ({"increment": 7}, "more than the data's 6"),
        ({"nesterov": True}, "needs a --momentum"),
        ({"buffer_per_class": 2}, "keeps no class-balanced memory"),
        ({"method": "icarl", "eval_every": 5}, "takes no --eval-every"),
        ({"blur": 0.5}, "no effect without --scenario blurry"),
        ({"mean": 0.5}, "same number of values"),
        ({"crop_share": 0.5}, "needs an --image-size"),
        ({"method": "inflora", "model": "mlp"}, "needs a ViT"),
        ({"method": "pass", "freeze": True}, "needs square images"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(arrays, options, message):
    with pytest.raises(cltrain.InputError, match=message):
        cltrain.run(dataset=arrays, **options)


def test_the_report_has_the_bounds_of_plain_sgd_alone(arrays, tmp_path):
    options = {
        "dataset": arrays,
        "tasks": 2,
        "steps": 3,
        "lr": 0.01,
        "batch_size": 2,
        "analyze": True,
    }
    for method in ("er", "finetune"):
        cltrain.run(method=method, out=tmp_path / method, **options)
    ((name, intra, cross),) = tables.build(comparing.gather([tmp_path], None)[0].groups)[
        "bounds"
    ].rows
    assert (name, intra.mean) == ("finetune", pytest.approx(2 / 120 * (1.01**3 - 1)))
    assert cross.mean == pytest.approx(intra.mean * 1.01**3)
    assert main(["report", str(tmp_path), "--lipschitz", "2"]) == 0
    assert f"{4 * intra.mean:.4f}" in (tmp_path / "report" / "bounds.md").read_text("utf-8")
    assert json.loads((tmp_path / "er" / "results.json").read_bytes())["train_samples"] == [
        120,
        120,
    ]
