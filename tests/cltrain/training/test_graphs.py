from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import cltrain
from cltrain.errors import Notice
from cltrain.training.gpu import graphs
from tests.cltrain import emulated_graphs
from tests.cltrain.experiments import METHODS, experiment, suited
from tests.helpers import flat, relative_error

# Rates that fp32 holds exactly, as the graph's tensor does.
BASE = {"tasks": 2, "epochs": 4, "train_per_class": 6, "fused": True, "buffer_size": 40}
BASE |= {"lr": 2**-7, "schedule": "constant", "augment": True}
CASES = [{"method": name} for name in METHODS if name not in ("gem", "ranpac")] + [
    {"method": "derpp", "refresh": "diagonal", "model": "convnet", "momentum": 0.5},
    {"method": "er", "refresh": "kfac", "refresh.first_task": 2, "refresh.interval": 3},
    {"method": "er", "refresh": "diagonal", "refresh.preset": "official", "add": "pronc"},
    {"method": "derpp", "batch_size": 2, "replay_size": 9, "optimizer": "adam", "epochs": 1},
    {"method": "derpp", "refresh": "diagonal", "precision": "fp16"},
    {"method": "derpp", "buffer_size": 5000},
    {"method": "mir", "replay_old_only": True, "steps_per_batch": 2, "model": "convnet"},
    {"method": "derpp", "replay_old_only": True, "steps_per_batch": 2, "refresh": "diagonal"},
    {"method": "ewc", "precision": "fp16", "method.curvature": "kfac"},
    {"method": "finetune", "optimizer": "natural", "fused": False, "natural.alpha": 2},
    {"method": "coda", "add": "ova", "augment": False},
]


def weights(arrays, options):
    run = experiment(arrays, **options)
    outcome = run.train(None, progress=False)
    return flat([*run.stepper.parameters(), *run.strategy.model.buffers()]), outcome


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case.values())))
def test_replayed_steps_do_what_eager_ones_do(arrays, monkeypatch, case):
    replays = emulated_graphs.install(monkeypatch)
    eager, _ = weights(arrays, BASE | case | {"graph": False})
    assert not replays
    captured, outcome = weights(arrays, BASE | case)
    assert outcome["environment"]["eager"] is None
    assert len(replays) >= 4
    assert torch.equal(captured, eager)


def test_a_replay_reads_the_newest_learning_rate(arrays, monkeypatch):
    options = BASE | {"method": "er", "schedule": "intra-task", "lr": 0.1, "milestones": 2}
    eager, _ = weights(arrays, options)
    emulated_graphs.install(monkeypatch)
    assert relative_error(weights(arrays, options)[0], eager) < 1e-6


class Waiting(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.flatten(1) / float(inputs.max()))


class Selecting(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.flatten(1) / (inputs > 0).nonzero().max())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"method": "gem"}, "GEM solves"),
        ({"analyze": True}, "--analyze"),
        ({"fused": False}, "not fused"),
        ({"model": Waiting}, "a step waits for the device"),
        ({"model": Selecting}, "capturing a step failed"),
    ],
)
def test_what_cannot_be_captured_runs_eagerly_and_says_so(arrays, monkeypatch, options, reason):
    def run():
        torch.manual_seed(0)
        own = {"model": options["model"](64, 6)} if "model" in options else {}
        return cltrain.run(dataset=arrays, device="cpu", batch_size=6, **BASE | options | own)

    expected, replays = run(), emulated_graphs.install(monkeypatch)
    with pytest.warns(Notice, match=f"run eagerly.*{reason}"):
        outcome = run()
    assert reason in outcome["environment"]["eager"]
    assert (outcome["feature_shift"], outcome["accuracy"], replays) == (
        expected["feature_shift"],
        expected["accuracy"],
        [],
    )


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case.values())))
def test_real_graphs(arrays, case):
    options = suited(BASE | case)
    dotted = {key: options.pop(key) for key in list(options) if "." in key}
    eager, captured = (
        cltrain.run(dataset=arrays, device="cuda", graph=graph, **options, **dotted)
        for graph in (False, True)
    )
    assert captured["environment"]["eager"] is None
    spreads = (own["collapse"][-1]["within_class_spread"] for own in (captured, eager))
    assert next(spreads) == pytest.approx(next(spreads), rel=1e-2)


def test_no_capture_is_tried_after_one_has_failed(arrays, monkeypatch):
    emulated_graphs.install(monkeypatch)
    tries = mock.Mock(side_effect=RuntimeError("operation not permitted when stream is capturing"))
    monkeypatch.setattr(graphs.Recorder, "capture", tries)
    with pytest.warns(Notice, match="capturing a step failed: operation not permitted"):
        cltrain.run(dataset=arrays, device="cpu", batch_size=6, **BASE)
    assert tries.call_count == 1


@pytest.mark.parametrize("refresh", ["none", "diagonal"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch, "_fused_sgd_"), (torch.amp.GradScaler, "update"), (SimpleNamespace(call=0), "call")],
    ids=["within the optimizer", "before the scaler's update", "after all"],
)
def test_a_step_whose_capture_failed_late_is_taken_afresh(
    arrays, monkeypatch, refresh, owner, name
):
    options = BASE | {"method": "er", "precision": "fp16", "refresh": refresh, "epochs": 2}
    options |= {"optimizer": "sgd", "batch_size": 6}
    eager, _ = weights(arrays, options | {"graph": False})
    emulated_graphs.install(monkeypatch)
    capture, refusal = graphs.Recorder.capture, RuntimeError("not permitted")

    def failing(recorder, work, generators):
        with mock.patch.object(owner, name, side_effect=refusal):
            capture(recorder, work, generators)
        raise refusal

    monkeypatch.setattr(graphs.Recorder, "capture", failing)
    with pytest.warns(Notice, match="capturing a step failed: not permitted"):
        assert torch.equal(weights(arrays, options)[0], eager)
