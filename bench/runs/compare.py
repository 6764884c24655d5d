"""Whole runs of clkernels beside a plain torch loop that does the same work.

Each contender has a process of its own, with the allocator setting of `clkernels run`. It warms up
there, which leaves all compiling out. Then they take turns, with another seed in each round.

`--with` adds contenders. Avalanche's DER++ passes 64 samples a step where ours passes 96, and it
fills its buffer only at the end of a task. A ViT's whole time includes loading its weights.
"""

import argparse
import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench import rows
from bench.accuracy.study import print_head, print_row
from bench.runs import figures, ours, plain, protocol
from bench.runs.cases import CASES, Case
from bench.runs.figures import Figures
from bench.runs.protocol import Job, Outcome


def _avalanche(job: Job, ready: bool = False) -> Outcome:
    warnings.simplefilter("ignore")  # It warns in each run that its logging is off.
    from bench.runs import peer  # Avalanche is optional.

    return peer.avalanche(job, ready)


CONTENDERS: dict[str, tuple[str, Callable[[Job], Outcome]]] = {
    "ours": ("clkernels", ours.run),
    "plain": ("plain loop", plain.loop),
    "compile": ("plain loop, `torch.compile`", functools.partial(plain.loop, compiles=True)),
    "ours-compile": ("clkernels `--compile`", functools.partial(ours.run, compile=True)),
    "ours-fused": ("clkernels `--fused`", functools.partial(ours.run, fused=True)),
    "ours-eager": ("clkernels `--graph false`", functools.partial(ours.run, graph=False)),
    "ours-bf16": ("clkernels `--precision bf16`", functools.partial(ours.run, precision="bf16")),
    "floor": ("floor: the model's steps alone", plain.bare),
    "avalanche": ("Avalanche, through PIL", _avalanche),
    "avalanche-ready": ("Avalanche, from ready tensors", functools.partial(_avalanche, ready=True)),
}
ALWAYS = "ours", "plain"
ONLY_FOR_REPLAY = "floor", "avalanche", "avalanche-ready"
SIZES = "classes", "tasks", "train_per_class", "test_per_class", "batch_size", "epochs"


class Setting(NamedTuple):
    """What the runs of all cases share."""

    dataset: str = protocol.MADE_UP
    device: str = "cpu"
    threads: int = 1
    rounds: int = 3


def measure(name: str, case: Case, setting: Setting, seed: int) -> tuple[Outcome, float]:
    """One run, and the peak memory of this process so far."""
    torch.set_num_threads(setting.threads)
    if setting.device != "cpu" and not name.startswith("ours"):  # Our runs set these themselves.
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
    job = Job(case, protocol.arrays_of(case, setting.dataset), setting.device, seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the run ended near chance")
        outcome = CONTENDERS[name][1](job)
    if setting.dataset == protocol.MADE_UP:
        outcome = outcome._replace(accuracy=None)
    return outcome, protocol.peak_mebibytes(setting.device)


def compare(
    case: Case, setting: Setting, further: Sequence[str] = (), apart: bool = True
) -> list[Figures]:
    """The figures of ours, of the plain loop and of the further contenders, in that order.

    Unless they run `apart`, they share this process with its allocator and its peak of memory.
    """
    names = [*ALWAYS, *further]
    variables = protocol.ALLOCATOR | {"OMP_NUM_THREADS": str(setting.threads)}
    outcomes: dict[str, list[Outcome]] = {name: [] for name in names}
    peaks = {}
    with contextlib.ExitStack() as stack:
        calls: dict[str, Callable[..., Any]] = dict.fromkeys(names, operator.call)
        if apart:
            calls = {name: stack.enter_context(protocol.own_process(**variables)) for name in names}
        for name, call in calls.items():
            # A compiler and cuDNN's benchmark must have seen every shape.
            needs_all = setting.device != "cpu" or name.endswith("compile")
            warm_up = case._replace(epochs=1) if needs_all else case.shortened()
            call(measure, name, warm_up, setting, 0)
        for seed in range(setting.rounds):
            for name, call in calls.items():
                outcome, peaks[name] = call(measure, name, case, setting, seed)
                outcomes[name].append(outcome)
    return [Figures.of(CONTENDERS[n][0], outcomes[n], outcomes["ours"], peaks[n]) for n in names]


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name, case in CASES.items() if case.model != "mlp"]
    parser.add_argument(
        "--dataset",
        required=True,
        help="an npz file with x_train and x_test (uint8, NHWC), y_train and y_test; or made-up",
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=usual)
    parser.add_argument("--threads", type=_count, default=1)
    parser.add_argument("--rounds", type=_count, default=3)
    parser.add_argument("--device", default="cpu")
    further = [name for name in CONTENDERS if name not in ALWAYS]
    parser.add_argument("--with", dest="further", nargs="+", choices=further, default=[])
    results = rows.RESULTS / "runs.csv"
    parser.add_argument("--results", type=Path, default=results, help="a CSV file to add rows to")
    changes = parser.add_argument_group("in place of the cases' own settings")
    changes.add_argument("--model")
    changes.add_argument("--weights", choices=["pretrained", "random"])
    for size in (*SIZES, "image_size"):
        changes.add_argument(f"--{size.replace('_', '-')}", type=_count)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    given = vars(parser.parse_args(arguments))
    setting = Setting(*(given[field] for field in Setting._fields))
    changes = {field: given[field] for field in Case._fields if given.get(field)}
    cases = [CASES[name]._replace(**changes) for name in given["cases"]]
    for case in cases:
        if case.classes % case.tasks:
            parser.error(f"{case.classes} classes do not make {case.tasks} tasks of one size")
        try:
            protocol.arrays_of(case.shortened()._replace(classes=case.classes), setting.dataset)
        except (OSError, KeyError, ValueError) as error:
            parser.error(f"--dataset: {error}")
    processor = rows.processor(setting.device)
    print(f"{processor}; threads: {setting.threads}; torch {torch.__version__}\n")
    print_head("Run", *figures.HEAD)
    for case in cases:
        unsuited = () if case.method in ("er", "derpp") else ONLY_FOR_REPLAY
        found = compare(case, setting, [name for name in given["further"] if name not in unsuited])
        run = {field: getattr(case, field) for field in ("method", "model", *SIZES)}
        run |= {"dataset": Path(setting.dataset).name, "rounds": setting.rounds}
        run["threads"] = setting.threads
        for own in found:
            print_row(f"{case.method}, {case.model}" if own is found[0] else "", *own.cells())
            rows.append(given["results"], run | own.row(), setting.device)


if __name__ == "__main__":
    main()
