"""Whole runs of ER and DER++: clkernels, a plain loop and Avalanche, in separate processes.

The contenders take turns, with another seed in each round. All keep their freed memory, as a run of
clkernels does.
"""

import argparse
import functools
import importlib.util
import statistics
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

import cltrain
from bench.accuracy.study import print_head, print_row
from bench.runs import plain, protocol
from bench.runs.protocol import ALPHA, BATCH, BETA, BUFFER, LR, TASKS, Job, Outcome
from cltrain.config.options import Config
from cltrain.data import sources
from cltrain.data.tasks import split
from cltrain.engine.heap import keeping_freed_memory, owning_process

OURS: dict[str, dict[str, Any]] = {
    "clkernels": {},
    "clkernels `--fused`": {"fused": True},
    "clkernels `--compile`": {"compile": True},
    "clkernels `--graph false`": {"graph": False},
    "clkernels `--precision bf16`": {"precision": "bf16"},
}
PLAIN = "plain loop"
LOOPS: dict[str, Callable[[Job], Outcome]] = {
    PLAIN: plain.loop,
    "plain loop, `torch.compile`": functools.partial(plain.loop, compiles=True),
    "floor: the model's steps alone": plain.bare,
}
PEERS = {"Avalanche": False, "Avalanche, from ready tensors": True}


def _ours(data: dict[str, Any], method: str, seed: int, options: dict[str, Any]) -> Outcome:
    options = options | data | {"method": method, "seed": seed, "tasks": TASKS, "epochs": 1}
    options |= {"batch_size": BATCH, "buffer_size": BUFFER, "lr": LR}
    options |= {"augment": False, "standardize": False, "dataset": _given(data) or data["dataset"]}
    weights = {"alpha": ALPHA, "beta": BETA} if method == "derpp" else {}
    if options.get("compile"):  # the time to compile is left out
        short: dict[str, Any] = options | {"steps": 3}
        cltrain.run(method_options=weights, **short)
    outcome = cltrain.run(method_options=weights, **options)
    return Outcome(outcome["train_seconds"], outcome["steps"], outcome["summary"]["class_il"])


def _given(data: dict[str, Any]) -> Any:
    if data["dataset"] != "made-up":
        return None
    return protocol.made_up(100 * (data.get("train_per_class") or 500), (3, 32, 32), 100)


def _job(data: dict[str, Any], method: str, seed: int) -> Job:
    config = Config(tasks=(TASKS,), **data)
    tasks = split(sources.load(config, _given(data)), config, torch.device(config.device))
    inputs, labels = (
        torch.cat([getattr(t.test, key) for t in tasks]) for key in ("inputs", "labels")
    )
    return Job(
        method,
        config.model,
        [(t.train.inputs, t.train.labels) for t in tasks],
        (inputs, labels),
        seed,
    )


def measure(name: str, data: dict[str, Any], method: str, seed: int) -> tuple[Outcome, float]:
    """With the peak memory."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if name in OURS:
        with owning_process():  # as under the command, and as the others get below
            outcome = _ours(data, method, seed, OURS[name])
    elif name in PEERS:
        from bench.runs import peer

        with keeping_freed_memory():
            outcome = peer.avalanche(_job(data, method, seed), PEERS[name])
    else:
        with keeping_freed_memory():
            outcome = LOOPS[name](_job(data, method, seed))
    return outcome, protocol.peak_mebibytes(data["device"])


def _cells(outcomes: Sequence[Outcome], ours: float) -> list[object]:
    seconds, steps, scores = zip(*outcomes, strict=True)
    median, score = statistics.median(seconds), ""
    if scores[0] is not None:
        score = f"{statistics.fmean(scores):.1f}"
        score += f" ± {statistics.stdev(scores):.1f}" if scores[1:] else ""
    extremes = f"{min(seconds):.2f}–{max(seconds):.2f}"
    return [f"{median:.2f}", extremes, f"{median / ours:.2f}", steps[0], score]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="fashion-mnist", help="made-up: noise like CIFAR-100")
    parser.add_argument("--data-dir", default=Config.data_dir)
    parser.add_argument("--model", default="mlp")
    parser.add_argument("--train-per-class", type=int)
    parser.add_argument("--one-process", action="store_true", help="quicker, but shares the peak")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--methods", nargs="+", default=["er", "derpp"], choices=["er", "derpp"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without", nargs="*", default=[], help="words in contenders' names")
    data = vars(parser.parse_args())
    methods, rounds, without = (data.pop(key) for key in ("methods", "rounds", "without"))
    apart = not data.pop("one_process")
    run = functools.partial(protocol.in_new_process, measure) if apart else measure
    without += ["--graph", "bf16"] if data["device"] == "cpu" else ["--fused"]
    without += [] if importlib.util.find_spec("avalanche") else ["Avalanche"]
    names = [n for n in (*OURS, *PEERS, *LOOPS) if not any(word in n for word in without)]
    print_head("Method", "Code", "Seconds", "Range", "Time ÷ ours", "Steps", "Class-IL", "Peak MiB")
    for method in methods:
        runs = [{name: run(name, data, method, seed) for name in names} for seed in range(rounds)]
        ours = statistics.median(one_round[names[0]][0].seconds for one_round in runs)
        for name in names:
            outcomes, peaks = zip(*(one_round[name] for one_round in runs), strict=True)
            print_row(method * (name == names[0]), name, *_cells(outcomes, ours), round(max(peaks)))


if __name__ == "__main__":
    main()
