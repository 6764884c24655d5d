"""The steps of `bench/gpu.sh`. Each yields rows of the table. On the CPU they are rehearsals."""

import collections
import functools
import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import torch

import clkernels as ck
import cltrain
from bench import sweep_tiles, timing, workloads
from bench.gpu.table import Row, Table, checked
from bench.runs import compare, protocol

Rows = Iterator[Row]


class Machine(NamedTuple):
    device: torch.device
    dataset: str

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def backends(self) -> list[str]:
        return ["cuda", "triton"] if self.is_gpu else ["cpu"]


def check(machine: Machine) -> Rows:
    name = torch.cuda.get_device_name() if machine.is_gpu else "the CPU, as a rehearsal"
    versions = (
        f"{package} {importlib.metadata.version(package)}" for package in ("torch", "triton")
    )
    yield Row("Machine", ", ".join([name, *versions]))
    dtypes = torch.float32, torch.bfloat16, torch.float16
    checks = ck.check_kernels(machine.device, dtypes=dtypes, replace=False)
    for backend in machine.backends:
        verdicts = collections.Counter(c.verdict for c in checks if c.backend == backend)
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
        yield checked(
            f"The {backend} kernels against the reference", counts, set(verdicts) == {"passed"}
        )
    for reason in dict.fromkeys(c.reason for c in checks if c.reason):
        yield checked("A kernel", reason, False)
    seconds = protocol.in_new_process(_seconds_to_check, machine.device)
    yield Row("Checking every op in a new process, once compiled", f"{seconds:.1f} s", "about 2 s")


def _seconds_to_check(device: torch.device) -> float:
    torch.ones(8, 8, device=device).sum().item()  # starting CUDA is no part of the check
    start = time.perf_counter()
    ck.check_kernels(device)
    return time.perf_counter() - start


def job(machine: Machine) -> Rows:
    """DER++ with refresh learning on ResNet-18, and DER++ beside the plain eager loop."""
    for backend in machine.backends:
        outcome = protocol.in_new_process(_main_job, machine, backend)
        served, eager = set(outcome["backends"].values()), outcome["environment"]["eager"]
        faults = [*outcome["kernel_failures"], *filter(None, [eager])]
        faults += [f"ops ran on {', '.join(served)}"] * (served != {backend})
        pace = f"{1e3 * outcome['train_seconds'] / outcome['steps']:.2f} ms a step"
        if machine.dataset != "made-up":
            pace += f", Class-IL {outcome['summary']['class_il']:.1f} after one epoch, one seed"
        what = f"`cifar100-derpp-500` with refresh, on the {backend} kernels"
        yield checked(what, "; ".join(faults) or pace, not faults)
    data = {"dataset": machine.dataset, "model": "resnet18", "device": str(machine.device)}
    if not machine.is_gpu:
        data |= {"dataset": "fashion-sample", "model": "mlp"}
    others = ["clkernels `--precision bf16`", "clkernels `--graph false`"] * machine.is_gpu
    seconds = {}
    for name in (compare.PLAIN, "clkernels", *others):
        seconds[name] = protocol.in_new_process(compare.measure, name, data, "derpp", 0)[0].seconds
        ratio, what = seconds[compare.PLAIN] / seconds[name], f"DER++ on {data['model']}: {name}"
        row = Row(what, f"{seconds[name]:.1f} s, {ratio:.2f}× the plain eager loop's speed")
        yield _aimed(row, "3×", ratio >= 3) if name == "clkernels" else row


def _aimed(row: Row, target: str, met: bool) -> Row:
    return row._replace(target=target, verdict="met" if met else "missed")


def _main_job(machine: Machine, backend: str) -> dict[str, Any]:
    if backend == "triton":
        sys.modules["clkernels._cuda"] = None  # type: ignore[assignment]  # as without nvcc
    made_up = machine.dataset == "made-up"
    dataset = protocol.made_up(20_000, (3, 32, 32), 100) if made_up else machine.dataset
    small: dict[str, Any] = {"model": "convnet", "tasks": 2, "train_per_class": 2}
    with tempfile.TemporaryDirectory() as out:
        return cltrain.run(
            preset="cifar100-derpp-500",
            refresh="diagonal",
            dataset=dataset,
            epochs=1,
            device=str(machine.device),
            out=out,
            **({} if machine.is_gpu else small),
        )


def bandwidth(machine: Machine) -> Rows:
    """The list ops' bytes a second, as a share of those of one large copy."""
    device = machine.device
    name, shapes = workloads.parameter_shapes(device)
    params, grads, fishers = operands = workloads.ascent_operands(shapes, device)
    sums, rng = [torch.zeros_like(param) for param in params], torch.tensor([0, 0], device=device)
    size = sum(param.nbytes for param in params)
    source, target = torch.zeros(2, size // 2, device=device)
    rows = [grad[None] for grad in grads]

    def seconds(call: timing.Contender) -> float:
        call = timing.replayed(call) if machine.is_gpu else call
        return statistics.median(timing.time_once(call, device, 10) for _ in range(7))

    peak = 2 * source.nbytes / seconds(lambda: target.copy_(source))
    yield Row("Floor: one copy, bytes read and written", f"{peak / 1e9:.0f} GB/s")
    # Each with the number of times that it reads or writes as many bytes as the parameters hold.
    calls: dict[str, tuple[int, timing.Contender]] = {
        "fisher_ascent_": (4, lambda: ck.fisher_ascent_(*operands, lr=1e-3, damping=1.0, rng=rng)),
        "quadratic_penalty_": (5, lambda: ck.quadratic_penalty_(sums, *operands, weight=1e-3)),
        "accumulate_squares_": (3, lambda: ck.accumulate_squares_(fishers, rows)),
        "multi_dot": (2, lambda: ck.multi_dot(params, grads)),
        "multi_add_": (3, lambda: ck.multi_add_(sums, grads, alpha=1e-3)),
    }
    for op, (passes, call) in calls.items():
        for backend in machine.backends:
            with ck.use_backend(backend):
                rate = passes * size / seconds(call)
            result = f"{rate / 1e9:.0f} GB/s, {rate / peak:.0%} of the copy"
            row = Row(f"`{op}` on {name}, {backend}", result)
            yield _aimed(row, "80%", rate >= 0.8 * peak) if op == "fisher_ascent_" else row


def _pytest(*arguments: str) -> Row:
    """A test that is skipped fails the step, since its kernel has then not run."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-q", "--tb=short", "--continue-on-collection-errors", f"--junitxml={report}"]
        done = subprocess.run([sys.executable, "-m", "pytest", *options, *arguments], check=False)
        suite = next(ElementTree.parse(report).iter("testsuite"))
    # The files that test an optional package are skipped as a whole, and hold no kernel's test.
    files = sum(skip.get("message") == "collection skipped" for skip in suite.iter("skipped"))
    tests, *others = (int(suite.attrib[key]) for key in ("tests", "failures", "errors", "skipped"))
    tests, others[2] = tests - files, others[2] - files
    counts = "{} passed, {} failed, {} errors, {} skipped".format(tests - sum(others), *others)
    return checked("pytest", counts, not done.returncode and tests > 0 and not any(others))


def tests(machine: Machine, *paths: str, rehearsal: str) -> Rows:
    # Most of the time goes to compiling Triton kernels, which several processes can share.
    workers = str(min(8, len(os.sched_getaffinity(0))))
    chosen = ["-m", "gpu"] if machine.is_gpu else ["-k", rehearsal, "-m", "not gpu"]
    yield _pytest(*paths, *chosen, "-n", workers)


def benchmarks(machine: Machine, *names: str) -> Rows:
    files = [str(file) for name in names for file in Path("bench").glob(f"*/bench_{name}.py")]
    for file in files if machine.is_gpu else files[-1:]:
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "times.json")
            chosen = "cuda" if machine.is_gpu else "cpu and not (DER or EWC or CPR)"
            outcome = _pytest(file, "-k", chosen, f"--benchmark-json={report}")
            cases = json.loads(report.read_bytes() or "{}").get("benchmarks", [])
        for case in cases:
            comparison = timing.Comparison(**case["extra_info"])
            ours = comparison.median(timing.OURS)
            ratios = (f"{name} {comparison.median(name) / ours:.2f}" for name in comparison.seconds)
            result = f"{1e3 * ours:.4g} ms. Time ÷ ours: {'; '.join(list(ratios)[1:])}"
            yield Row(comparison.title, result)
        yield outcome._replace(what=file)


def tiles(machine: Machine) -> Rows:
    if not machine.is_gpu:
        yield Row("Tile sizes", "only a GPU has them")
        return
    for title, seconds in sweep_tiles.sweeps():
        now, best = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
        times = (f"{1e6 * seconds[tile]:.1f} µs with {tile}" for tile in (now, best))
        yield Row(title, "now {}; best {}".format(*times))


def sanitizer(machine: Machine) -> Rows:
    tool = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "1"] * machine.is_gpu
    command = [sys.executable, "-m", "cltrain", "check", "--strict", f"--device={machine.device}"]
    # Without torch's cache each tensor is an allocation of its own, which memcheck can guard.
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    code = subprocess.run([*tool, *command], env=variables, check=False).returncode
    yield checked(
        f"`clkernels check` {'under memcheck' * machine.is_gpu}", f"exit code {code}", not code
    )


STEPS: dict[str, Callable[[Machine], Rows]] = {
    "check": check,
    "job": job,
    "bandwidth": bandwidth,
    "op-tests": lambda machine: tests(machine, "tests/ops", rehearsal="philox and reference"),
    "run-tests": functools.partial(tests, rehearsal="test_the_default_run"),
    "list-ops": lambda machine: benchmarks(
        machine, "ascent", "batch", "penalty", "dots", "squares", "reservoir"
    ),
    "row-ops": lambda machine: benchmarks(machine, "batch_norm", "etf", "prompts", "ova"),
    "curvature": lambda machine: benchmarks(machine, "diagonal", "kfac", "steps"),
    "tiles": tiles,
    "sanitizer": sanitizer,
}


def main(step: str, folder: str, device: str, dataset: str) -> None:
    table = Table(Path(folder))
    if device == "cuda" and not torch.cuda.is_available():
        table.add(step, checked("A GPU", "torch sees none", False))
        return
    for row in STEPS[step](Machine(torch.device(device), dataset)):
        table.add(step, row)


if __name__ == "__main__":
    main(*sys.argv[1:])
