"""The ways in which bench/gpu.sh must fail. CI also rehearses all of its steps on the CPU."""

import sys

import torch

from bench.gpu import __main__ as script
from bench.gpu import steps
from bench.gpu.table import FAILED
from clkernels.ops import dispatch


def test_the_script_knows_every_step():
    assert list(steps.STEPS) == script.STEPS


def test_a_skipped_kernel_is_a_failure(monkeypatch):
    monkeypatch.setattr(dispatch, "_missing", lambda *_: "it was not built")
    monkeypatch.setattr(steps.protocol, "in_new_process", lambda *_: 1.0)
    rows = steps.check(steps.Machine(torch.device("cpu"), "made-up"))
    assert "it was not built" in [row.result for row in rows if row.verdict == FAILED]


def test_a_skipped_test_is_a_failure(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\ndef test_it(): pytest.skip()\ndef test_b(): 1"
    )
    row = steps._pytest(str(tmp_path))
    assert (row.result, row.verdict) == ("1 passed, 0 failed, 0 errors, 1 skipped", FAILED)


def test_a_step_past_its_limit_fails_and_the_next_still_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu.sh", str(tmp_path), "job", "tiles", "--seconds=0.2"])
    monkeypatch.setattr(script, "is_built", lambda: True)
    monkeypatch.setattr(script.signal, "signal", lambda *_: None)
    (tmp_path / "rows.json").write_text('{"check": [["An earlier | row", "1", "", "passed"]]}')
    code = script.main()
    table = (tmp_path / "gpu.md").read_text()
    assert (code, table.count("stopped after 0 s")) == (1, 2)
    assert "| check | An earlier \\| row | 1 |  | passed |" in table
