"""`pytest bench` runs every comparison and ends with one table.

Without these two settings, glibc returns large blocks to the system between calls. Their page
faults can add half to any contender's time, and more to that of eager code:

    export MALLOC_TRIM_THRESHOLD_=1000000000 MALLOC_MMAP_THRESHOLD_=1000000000
"""

from pathlib import Path

import pytest
import torch

import clkernels as ck
from bench import rows, timing

COMPARISONS = []


def pytest_addoption(parser):
    parser.addoption("--table", metavar="FILE", help="also write the table of results here")
    parser.addoption("--results", metavar="FILE", type=Path, help="a CSV file to add the rows to")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    torch.manual_seed(0)
    torch.compiler.reset()
    return torch.device(request.param)


@pytest.fixture
def compare(benchmark, device, pytestconfig):
    """Times the contenders in turn in each round. pytest-benchmark's own figures are of ours."""

    def run(title, contenders, rounds=15):
        with ck.record_backends() as backends:
            calls = timing.calls_per_round(contenders, device)
        assert "reference" not in " ".join(backends.values()), "a fallback would be timed"
        seconds = {name: [] for name in contenders}

        def one_round():
            for name, contender in contenders.items():
                seconds[name].append(timing.time_once(contender, device, calls[name]))

        def ours():
            timing.time_once(contenders[timing.OURS], device)

        benchmark.pedantic(ours, setup=one_round, rounds=rounds)
        benchmark.extra_info |= {"title": title, "seconds": seconds}
        if rounds > 1 and not benchmark.disabled:
            COMPARISONS.append(timing.Comparison(f"{title}, {device.type}", seconds))
            if file := pytestconfig.getoption("--results"):
                for row in timing.Comparison(title, seconds).rows():
                    rows.append(file, row, device.type)

    return run


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if not COMPARISONS:
        return
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    cpu = f"{torch.backends.cpu.get_cpu_capability()} on {torch.get_num_threads()} threads"
    text = f"torch {torch.__version__}, {cpu}{gpu}\n\n{timing.table(COMPARISONS)}\n"
    terminalreporter.section("comparisons")
    terminalreporter.write(text)
    if path := config.getoption("--table"):
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
