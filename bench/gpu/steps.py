"""The steps of `bench/gpu.sh`. Each yields rows of the table. On the CPU they are rehearsals."""

import collections
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

import clkernels as ck
import cltrain
from bench import sweep_tiles, timing, workloads
from bench.gpu import benchmarks, kernels, pipeline
from bench.gpu.machine import Machine
from bench.gpu.table import Row, Rows, Table, aimed, checked
from bench.runs import compare, protocol
from bench.runs.cases import CASES
from clkernels.ops import dispatch

# The speed that a run should have, over that of the plain eager loop.
TARGETS = {"derpp": 5, "koppa": 2}
# All batches are full, and there are two tasks, so that a run has few captures among its steps.
_CONVOLUTIONAL: dict[str, Any] = {"classes": 100, "tasks": 2, "test_per_class": 20}
_PROMPTED: dict[str, Any] = _CONVOLUTIONAL | {"test_per_class": 2, "weights": "random"}
GPU_CASES = {
    "derpp": CASES["derpp"]._replace(**_CONVOLUTIONAL, train_per_class=192, epochs=2),
    "er": CASES["er"]._replace(**_CONVOLUTIONAL, train_per_class=100),
    "icarl": CASES["icarl"]._replace(
        **_CONVOLUTIONAL, train_per_class=192, epochs=4, buffer_size=3200
    ),
    **{
        name: CASES[name]._replace(**_PROMPTED, train_per_class=16, epochs=2, batch_size=32)
        for name in ("koppa", "coda")
    },
}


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


def runs(machine: Machine, *names: str, further: Sequence[str] = ()) -> Rows:
    """Whole runs beside the plain eager loop, each after a warm-up in its own process."""
    setting = compare.Setting(machine.dataset, str(machine.device), rounds=2)
    for name in names:
        case = GPU_CASES[name]
        if machine.is_gpu:
            found = compare.compare(case, setting, further)
        else:
            model = "test_vit" if case.has_prompts else "slim-resnet18"
            case = case._replace(model=model, classes=2, train_per_class=2, test_per_class=1)
            case = case._replace(epochs=1, image_size=32)
            found = compare.compare(case, setting._replace(rounds=1), apart=False)
        plain = found[1]
        for own in found:
            speedup = plain.train_seconds / own.train_seconds
            result = f"{own.train_seconds:.2f} s of training, {speedup:.2f}× the plain loop's speed"
            result += f"; {own.run_seconds:.2f} s with scoring; {own.peak_mib} MiB"
            if own.class_il is not None:
                result += f"; Class-IL {own.class_il:.1f}"
            row = Row(f"{case.method} on {case.model}: {own.code}", result)
            target = TARGETS.get(name) if own is found[0] else None
            yield aimed(row, f"{target}×", speedup >= target) if target else row


def more_runs(machine: Machine) -> Rows:
    yield from runs(machine, "coda", "er", "icarl")
    yield from runs(machine, "derpp", further=["ours-bf16", "ours-eager"])


def job(machine: Machine) -> Rows:
    """DER++ with refresh learning on ResNet-18, with the CUDA module and without it."""
    for backend in machine.backends:
        outcome = protocol.in_new_process(_main_job, machine, backend)
        faults = [*outcome["kernel_failures"], *filter(None, [outcome["environment"]["eager"]])]
        faults += _fallbacks(outcome["backends"], backend)
        pace = f"{1e3 * outcome['train_seconds'] / outcome['steps']:.2f} ms a step, with compiling"
        if machine.dataset != "made-up":
            pace += f", Class-IL {outcome['summary']['class_il']:.1f} after one epoch, one seed"
        what = f"`cifar100-derpp-500` with refresh, on the {backend} kernels"
        yield checked(what, "; ".join([pace, *faults]), not faults)


def _fallbacks(served: dict[str, str], backend: str) -> Iterator[str]:
    """Each op must run on this backend if it has a kernel there, and else on the next it has."""
    order = [backend, "triton"] if backend == "cuda" else [backend]
    for op, used in served.items():
        best = next((name for name in order if name in dispatch.registered()[op].by_backend), used)
        if used != best:
            yield f"{op} ran on {used}, not on {best}"
    if backend not in served.values():
        yield f"no op ran on {backend}"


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

    peak = 2 * source.nbytes / machine.seconds(lambda: target.copy_(source))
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
                rate = passes * size / machine.seconds(call)
            result = f"{rate / 1e9:.0f} GB/s, {rate / peak:.0%} of the copy"
            row = Row(f"`{op}` on {name}, {backend}", result)
            yield aimed(row, "80%", rate >= 0.8 * peak) if op == "fisher_ascent_" else row


def _pytest(*arguments: str, files_may_skip: bool = False) -> Row:
    """A test that is skipped fails the step, since its kernel has then not run."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-q", "--tb=short", "--continue-on-collection-errors", f"--junitxml={report}"]
        done = subprocess.run([sys.executable, "-m", "pytest", *options, *arguments], check=False)
        suite = next(ElementTree.parse(report).iter("testsuite"))
    # The files that test an optional package are skipped as a whole, and hold no kernel's test.
    skips = [skip.get("message") for skip in suite.iter("skipped")]
    files = skips.count("collection skipped") if files_may_skip else 0
    tests, *others = (int(suite.attrib[key]) for key in ("tests", "failures", "errors", "skipped"))
    tests, others[2] = tests - files, others[2] - files
    counts = "{} passed, {} failed, {} errors, {} skipped".format(tests - sum(others), *others)
    return checked("pytest", counts, not done.returncode and tests > 0 and not any(others))


def tests(machine: Machine, *paths: str, rehearsal: str) -> Rows:
    # Most of the time goes to compiling Triton kernels, which several processes can share.
    workers = str(min(8, len(os.sched_getaffinity(0))))
    chosen = ["-m", "gpu"] if machine.is_gpu else ["-k", rehearsal, "-m", "not gpu"]
    yield _pytest(*paths, *chosen, "-n", workers, files_may_skip=True)


def benchmark_files(machine: Machine, step: str, rehearsal: str) -> Rows:
    """A rehearsal imports all of the step's files, and runs only the cases that it names."""
    files = []
    for file in benchmarks.files_of(step):
        if reason := benchmarks.why_left_out(file):
            yield Row(file, f"left out: {reason}")
        else:
            files.append(file)
    for group in [[file] for file in files] if machine.is_gpu else [files]:
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "times.json")
            paths = [str(benchmarks.BENCH / file) for file in group]
            chosen = "cuda" if machine.is_gpu else f"cpu and {rehearsal}"
            outcome = _pytest(*paths, "-k", chosen, f"--benchmark-json={report}")
            cases = json.loads(report.read_bytes() or "{}").get("benchmarks", [])
        for case in cases:
            comparison = timing.Comparison(**case["extra_info"])
            ours = comparison.median(timing.OURS)
            ratios = (f"{name} {comparison.median(name) / ours:.2f}" for name in comparison.seconds)
            result = f"{1e3 * ours:.4g} ms. Time ÷ ours: {'; '.join(list(ratios)[1:])}"
            yield Row(comparison.title, result)
        yield outcome._replace(what=", ".join(group))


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
    "runs": lambda machine: runs(machine, "derpp", "koppa"),
    "job": job,
    "bandwidth": bandwidth,
    "kernels": kernels.rows,
    "pipeline": pipeline.rows,
    "op-tests": lambda machine: tests(machine, "tests/ops", rehearsal="philox and reference"),
    "run-tests": lambda machine: tests(
        machine, "tests", "--ignore=tests/ops", rehearsal="test_the_default_run"
    ),
    "more-runs": more_runs,
    "list-ops": lambda machine: benchmark_files(machine, "list-ops", "test_reservoir"),
    "row-ops": lambda machine: benchmark_files(machine, "row-ops", "test_ova_scores"),
    "curvature": lambda machine: benchmark_files(
        machine, "curvature", "test_steps and not (DER or EWC or CPR)"
    ),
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
