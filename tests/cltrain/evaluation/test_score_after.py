"""Scoring after some tasks only."""

import json

import pytest
import torch
from torch import nn

import cltrain
from cltrain.cli import main
from cltrain.errors import InputError
from cltrain.store import checkpoint
from tests.cltrain.experiments import of_classes, suited
from tests.cltrain.store.test_resume import ending, interrupting, until_finished  # noqa: F401
from tests.helpers import flat

SMALL = {"epochs": 1, "batch_size": 8, "device": "cpu", "buffer_size": 30, "tasks": 6}


@pytest.mark.parametrize(
    ("asked", "scored"),
    [("last", [6]), ("every 4", [4, 6]), ("1,3", [1, 3, 6]), ([2, "last"], [2, 6]), (5, [5, 6])],
)
def test_the_scored_rows_are_those_of_a_run_that_scores_all(arrays, asked, scored):
    whole, some = (
        cltrain.run(dataset=arrays, method="er", score_after=after, **SMALL)
        for after in ("all", asked)
    )
    for key in ("routing", "collapse", "top5"):
        assert some[key] == [row if n in scored else None for n, row in enumerate(whole[key], 1)]
    rows = whole["accuracy"]["class_il"]
    assert some["accuracy"]["class_il"] == [row if len(row) in scored else None for row in rows]
    shifts = enumerate(whole["feature_shift"][-1], 1)
    assert some["feature_shift"][-1] == pytest.approx(
        [shift if number in scored else None for number, shift in shifts], abs=1e-5
    )
    undefined = dict.fromkeys(["forgetting", "average_incremental_accuracy"])
    assert some["summary"] == whole["summary"] | undefined
    assert some["flops"] == whole["flops"]


class Noisy(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) + torch.rand(())


@pytest.mark.parametrize("method", ["derpp", "vcl", "icarl", "ranpac", "pronc", "l2p"])
def test_scoring_changes_no_weight(arrays, tmp_path, method):
    options = suited(SMALL | {"method": method, "tasks": 3, "train_per_class": 8})
    for after in ("all", "last"):
        cltrain.run(dataset=arrays, score_after=after, out=tmp_path / after, **options)
    models = (cltrain.load(tmp_path / after).model for after in ("all", "last"))
    assert torch.equal(*(flat(model.state_dict().values()) for model in models))


def test_a_model_that_draws_while_it_is_scored_trains_alike(arrays):
    def weights(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Dropout(), Noisy(64, 6))
        cltrain.run(model=model, dataset=arrays, method="er", **SMALL | options)
        return flat(model.parameters())

    assert torch.equal(weights(score_after="last"), weights(eval_every=16, prequential=True))


def test_a_run_scored_at_the_end_passes_and_writes_in_proportion(tmp_path, monkeypatch):
    model, rows, labels = (
        nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 120)),
        [],
        torch.arange(600) % 120,
    )
    model.register_forward_hook(lambda m, _, out: None if m.training else rows.append(len(out)))
    monkeypatch.setattr(checkpoint.Pace, "WORK_PER_WRITE", 1e9)
    write, writes = checkpoint.write, []
    monkeypatch.setattr(checkpoint, "write", lambda *given: writes.append(write(*given)))
    data, options = (torch.randn(600, 4), labels) * 2, SMALL | {"tasks": 60, "score_after": "last"}
    cltrain.run(model=model, dataset=data, method="finetune", **options)
    assert 600 <= sum(rows) < 620
    cltrain.run(dataset=data, method="finetune", out=tmp_path, **options)
    assert len(writes) == 2


def test_it_resumes_and_continues(arrays, tmp_path, interrupting):  # noqa: F811
    options = SMALL | {"method": "er", "tasks": 4, "score_after": "2"}
    options |= {"dataset": of_classes(arrays, range(4)), "eval_every": 24, "prequential": True}
    first = cltrain.run(out=tmp_path / "whole", **options)
    more = {"dataset": of_classes(arrays, [4, 5]), "tasks": 2, "score_after": "last"}
    later = cltrain.run(out=tmp_path / "later", continue_from=tmp_path / "whole", **more)
    assert later["accuracy"]["class_il"][-2] is None is later["summary"]["stability_gap"]
    assert later["flops"] > first["flops"]
    assert later["prequential"]["samples"] == 240
    interrupting(3)
    assert until_finished(out=tmp_path / "broken", **options) >= 5
    assert ending(tmp_path / "broken") == ending(tmp_path / "whole")
    assert checkpoint.read(tmp_path / "broken")["results"]["flops"] == first["flops"]


def test_the_command_shows_the_scored_rows(tmp_path, capsys):
    flags = "run --method er --epochs 1 --train-per-class 8 --score-after every 2 --out"
    assert main([*flags.split(), str(tmp_path)]) == 0
    shown = capsys.readouterr()
    assert "forgetting undefined" in shown.out
    assert [line[:8] for line in shown.err.splitlines() if line.startswith("task ")] == [
        "task 2/5",
        "task 4/5",
        "task 5/5",
    ]
    results = json.loads((tmp_path / "results.json").read_bytes())
    assert results["peak_memory_bytes"] > results["state_bytes"]


@pytest.mark.parametrize("asked", ["0", "every", "every 0", "first", "", "all,2", "7", "-1"])
def test_what_names_no_task_is_refused(arrays, asked):
    with pytest.raises(InputError, match="--score-after"):
        cltrain.run(dataset=arrays, score_after=asked, **SMALL)
