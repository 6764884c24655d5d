"""The ways in which bench/gpu.sh must fail. CI also rehearses all of its steps on the CPU."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bench.gpu import __main__ as script
from bench.gpu import benchmarks, steps
from bench.gpu.table import FAILED, Row
from clkernels.ops import dispatch

GPU = steps.Machine(torch.device("cuda"), "made-up")
CPU = steps.Machine(torch.device("cpu"), "made-up")
BENCHMARK_STEPS = "list-ops", "row-ops", "curvature"


@pytest.fixture
def command(monkeypatch):
    """Runs the script with some arguments, as if the kernels were built."""
    monkeypatch.setattr(script, "is_built", lambda: True)
    monkeypatch.setattr(script.signal, "signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpu.sh", *map(str, arguments)])
        return script.main()

    return run


@pytest.fixture
def pytest_calls(monkeypatch):
    """The arguments of each pytest that a step would start."""
    calls = []

    def record(*arguments, **_):
        calls.append(arguments)
        if arguments[-1].startswith("--benchmark-json="):
            Path(arguments[-1].partition("=")[2]).touch()
        return Row("pytest", "")

    monkeypatch.setattr(steps, "_pytest", record)
    return calls


def test_the_script_knows_every_step():
    assert list(steps.STEPS) == script.STEPS


def test_a_skipped_kernel_is_a_failure(monkeypatch):
    monkeypatch.setattr(dispatch, "_missing", lambda *_: "it was not built")
    monkeypatch.setattr(steps.protocol, "in_new_process", lambda *_: 1.0)
    rows = steps.check(CPU)
    assert "it was not built" in [row.result for row in rows if row.verdict == FAILED]


def test_a_skipped_test_is_a_failure(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\ndef test_it(): pytest.skip()\ndef test_b(): 1"
    )
    row = steps._pytest(str(tmp_path))
    assert (row.result, row.verdict) == ("1 passed, 0 failed, 0 errors, 1 skipped", FAILED)


def test_a_step_past_its_limit_fails_and_the_next_still_runs(tmp_path, command):
    (tmp_path / "rows.json").write_text('{"check": [["An earlier | row", "1", "", "passed"]]}')
    code = command(tmp_path, "job", "tiles", "--seconds=0.2")
    table = (tmp_path / "gpu.md").read_text()
    assert (code, table.count("stopped after 0 s")) == (1, 2)
    assert "| check | An earlier \\| row | 1 |  | passed |" in table


def test_the_bare_command_ends_in_ten_minutes_if_every_step_hangs(tmp_path, command, monkeypatch):
    limits = {}

    def hang(work, log, seconds, show):
        log.touch()
        limits[work[3]] = seconds
        return "stopped"

    monkeypatch.setattr(script, "run", hang)
    monkeypatch.setattr(script, "time", SimpleNamespace(monotonic=lambda: sum(limits.values())))
    monkeypatch.setenv("OUT", str(tmp_path))
    assert command() == 1
    assert list(limits)[:2] == ["check", "runs"]
    assert sum(limits.values()) == pytest.approx(560)
    assert min(limits.values()) > 10
    assert (tmp_path / "gpu.md").read_text().count(FAILED) == len(limits)


def test_a_rehearsal_takes_every_step(tmp_path, command, monkeypatch):
    taken = []
    monkeypatch.setattr(script, "run", lambda work, *_: taken.append(work[3]))
    assert command(tmp_path, "--device=cpu") == 0
    assert taken == script.STEPS


def test_a_row_is_printed_while_its_step_still_runs(tmp_path, capsys):
    table, seen = script.Table(tmp_path), tmp_path / "seen"
    table.start("job")
    step = (
        "import pathlib, sys, time\n"
        "from bench.gpu.table import Row, Table\n"
        "folder = pathlib.Path(sys.argv[1])\n"
        "Table(folder).add('job', Row('first', '1 ms'))\n"
        "while not (folder / 'seen').exists(): time.sleep(0.01)"
    )
    print_new = script.printer(table, "job")

    def show():
        print_new()
        if printed := capsys.readouterr().out:
            with seen.open("a") as file:
                file.write(printed)

    work = [sys.executable, "-c", step, str(tmp_path)]
    assert script.run(work, tmp_path / "log.txt", 300, show) is None
    show()
    assert seen.read_text() == "| job | first | 1 ms |  |  |\n"


def test_the_whole_runs_are_held_against_their_targets(monkeypatch):
    def figures(code, seconds):
        times = {"train_seconds": seconds, "run_seconds": seconds}
        return SimpleNamespace(code=code, peak_mib=1, class_il=None, **times)

    monkeypatch.setattr(steps.compare, "compare", lambda *_: [figures("ours", 1), figures("", 4)])
    rows = [(row.target, row.verdict) for row in steps.STEPS["runs"](GPU)]
    assert rows == [("5×", "missed"), ("", ""), ("2×", "met"), ("", "")]


def job_rows(monkeypatch, with_module, without_module):
    def main_job(_function, _machine, backend):
        served = with_module if backend == "cuda" else without_module
        healthy = {"kernel_failures": [], "environment": {"eager": None}}
        return healthy | {"backends": served, "train_seconds": 3.0, "steps": 1000}

    monkeypatch.setattr(steps.protocol, "in_new_process", main_job)
    return list(steps.job(GPU))


def healthy_backends(*installed):
    return {
        op: next((name for name in kernels.by_backend if name in installed), "reference")
        for op, kernels in dispatch.registered().items()
    }


def test_the_job_passes_where_some_ops_have_only_triton(monkeypatch):
    served = healthy_backends("cuda", "triton")
    assert {"cuda", "triton"} <= set(served.values())
    rows = job_rows(monkeypatch, served, healthy_backends("triton"))
    assert [row.verdict for row in rows] == ["passed", "passed"]


@pytest.mark.parametrize(
    ("op", "used"),
    [
        ("fisher_ascent_", "triton"),
        ("fisher_ascent_", "cuda+reference"),
        ("segment_batch_norm", "reference"),
    ],
)
def test_the_job_fails_on_a_fallback_and_keeps_its_time(monkeypatch, op, used):
    row, _ = job_rows(monkeypatch, healthy_backends("cuda", "triton") | {op: used}, {})
    assert row.verdict == FAILED
    assert row.result.startswith("3.00 ms a step")
    assert f"{op} ran on {used}" in row.result


@pytest.mark.parametrize("machine", [GPU, CPU], ids=["gpu", "rehearsal"])
def test_each_benchmark_file_is_run_once_or_named_with_a_reason(machine, pytest_calls, monkeypatch):
    monkeypatch.setitem(sys.modules, "curvlinops", None)
    rows = [row for step in BENCHMARK_STEPS for row in steps.STEPS[step](machine)]
    left_out = {row.what: row.result for row in rows if row.result}
    run = [argument for call in pytest_calls for argument in call if argument.endswith(".py")]
    named = [str(benchmarks.BENCH / file) for file in left_out]
    assert sorted(run + named) == sorted(map(str, benchmarks.BENCH.rglob("bench_*.py")))
    assert left_out.pop("curvature/bench_kfac.py") == "left out: it needs curvlinops"
    assert set(left_out) <= set(benchmarks.CPU_ONLY)


def test_a_new_benchmark_file_gets_a_step(tmp_path, pytest_calls, monkeypatch):
    monkeypatch.setattr(benchmarks, "BENCH", tmp_path)
    (tmp_path / "new/folder").mkdir(parents=True)
    (file := tmp_path / "new/folder/bench_it.py").touch()
    for step in BENCHMARK_STEPS:
        list(steps.STEPS[step](GPU))
    assert [call[0] for call in pytest_calls] == [str(file)]


def test_a_benchmark_file_that_lacks_a_package_is_a_failure(tmp_path):
    (tmp_path / "test_good.py").write_text("def test_it(): 1")
    (tmp_path / "test_lacking.py").write_text("import pytest\npytest.importorskip('not_there')")
    assert steps._pytest(str(tmp_path)).verdict == FAILED
    assert steps._pytest(str(tmp_path), files_may_skip=True).verdict == "passed"


def test_the_run_tests_leave_out_those_of_the_ops(pytest_calls):
    for step in ("op-tests", "run-tests"):
        list(steps.STEPS[step](GPU))
    of_ops, others = pytest_calls
    assert others[:2] == ("tests", f"--ignore={of_ops[0]}")
