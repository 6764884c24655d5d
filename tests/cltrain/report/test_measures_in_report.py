"""The report's costs, stability gap and rows that were not scored."""

import csv
import json
import re

import pytest

import cltrain
from cltrain.cli import main
from cltrain.errors import InputError
from cltrain.store import results
from tests.cltrain.report.test_report import edit

SMALL = {"epochs": 1, "batch_size": 8, "tasks": 3, "device": "cpu"}


def test_runs_that_measured_different_things_share_a_page(arrays, tmp_path):
    watched = {"method": "er", "eval_every": 16, "prequential": True}
    full = cltrain.run(dataset=arrays, out=tmp_path / "a", **watched, **SMALL)
    cltrain.run(dataset=arrays, out=tmp_path / "b", seed=1, score_after="1", **watched, **SMALL)
    cltrain.run(dataset=arrays, out=tmp_path / "c", method="der", score_after="last", **SMALL)
    edit(tmp_path / "c" / "results.json", lambda own: [own.pop(key) for key in ("flops", "top5")])
    assert main(["report", str(tmp_path), "--table.metrics", "class-il,worst-case,flops"]) == 0
    out = tmp_path / "report"
    heads = re.findall(r"<thead>(.*?)</thead>", (out / "index.html").read_text("utf-8"), re.DOTALL)
    first, second, third = ({*re.findall(r">([^<]+)</th>", head)} for head in heads[:3])
    assert {"Class-IL", "Compute (GFLOP)", "Worst-case accuracy"} <= first
    assert {"Task-IL", "Δ Class-IL", "Top-5", "Prequential"} <= second
    assert not first & (second | third)
    assert all((out / f"{stem}.png").exists() for stem in ("costs", "stability"))
    er, der = csv.DictReader((out / "costs.csv").read_text("utf-8-sig").splitlines())
    assert float(er["Compute (GFLOP)"]) == pytest.approx(full["flops"] / 1e9)
    assert der["Compute (GFLOP)"] == ""


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("accuracy", lambda own: own["accuracy"]["class_il"].__setitem__(-1, None)),
        ("anytime", lambda own: own["anytime"]["by_task"].pop()),
        ("anytime", lambda own: own["anytime"]["by_task"][0].clear()),
        ("flops", lambda own: own.update(flops="many")),
        ("stability", lambda own: own["stability"].pop("stability_gap")),
    ],
)
def test_a_damaged_measure_is_named(arrays, tmp_path, key, damage):
    damage(outcome := cltrain.run(dataset=arrays, method="er", eval_every=80, **SMALL))
    (file := tmp_path / "results.json").write_text(json.dumps(outcome))
    with pytest.raises(InputError, match=f'"{key}" is missing or malformed'):
        results.read(file)
