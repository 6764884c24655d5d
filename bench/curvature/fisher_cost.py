"""The diagonal Fisher's time and memory on a CPU, beside those of one plain gradient pass."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from bench import timing
from bench.rows import Table
from cltrain import models

PLAIN = "plain gradient"
# `vmap` holds a gradient for each sequence of a chunk, and all 16 would take 5.2 GB.
CHUNK = 4


def resnet18() -> dict[str, timing.Contender]:
    """A batch of 32 images of 32 × 32 pixels."""
    inputs, labels = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
    model = models.build("resnet18", (3, 32, 32), 10).eval()
    return {
        PLAIN: lambda: gradient(model, F.cross_entropy(model(inputs), labels)),
        "`diagonal_fisher`, sampled": lambda: ck.curvature.diagonal_fisher(
            model, [(inputs, labels)]
        ),
    }


def distilgpt2() -> dict[str, timing.Contender]:
    """16 sequences of 64 tokens."""
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.eval().config.use_cache = False
    ids = torch.randint(model.config.vocab_size, (16, 64))
    params = {name: param.detach() for name, param in model.named_parameters()}
    targets = F.pad(ids[:, 1:], (0, 1), value=-100)

    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")

    def ours(kind: str) -> timing.Contender:
        batches = [{"input_ids": ids, "labels": ids}]
        return lambda: ck.curvature.diagonal_fisher(
            model, batches, kind=kind, likelihood="next-token"
        )

    def loop() -> None:
        totals = [torch.zeros_like(param) for param in params.values()]
        for row, own in zip(ids.split(1), targets.split(1), strict=True):
            grads = gradient(model, loss(model(row).logits, own))
            torch._foreach_addcmul_(totals, grads, grads)

    def one_loss(params: dict[str, Tensor], row: Tensor, own: Tensor) -> Tensor:
        return loss(torch.func.functional_call(model, params, row[None]).logits, own[None])

    def vmapped() -> None:
        totals = [torch.zeros_like(param) for param in params.values()]
        per_sample = torch.func.vmap(torch.func.grad(one_loss), in_dims=(None, 0, 0))
        for part in zip(ids.split(CHUNK), targets.split(CHUNK), strict=True):
            for total, grads in zip(totals, per_sample(params, *part).values(), strict=True):
                total += grads.square_().sum(0)

    return {
        PLAIN: lambda: gradient(model, loss(model(ids).logits, targets)),
        "`diagonal_fisher`, empirical": ours("empirical"),
        "`diagonal_fisher`, sampled": ours("sampled"),
        "per-sample loop, empirical": loop,
        f"`vmap` over {CHUNK} sequences, empirical": vmapped,
    }


def gradient(model: nn.Module, loss: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(loss, list(model.parameters()))


def peak_megabytes(contender: timing.Contender) -> float:
    """The most that torch's allocator held during the call. The weights are not counted."""
    with torch.profiler.profile(profile_memory=True) as profile:
        contender()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = json.loads(path.read_text("utf-8"))["traceEvents"]
    changes = [event["args"] for event in events if event.get("name") == "[memory]"]
    return max(change["Total Allocated"] for change in changes) / 1e6


def main() -> None:
    cases = {"resnet18": resnet18, "distilgpt2": distilgpt2}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=cases)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(max(options.threads))
    contenders = cases[options.model]()
    peaks = {name: peak_megabytes(run) for name, run in contenders.items()}  # also warms them up
    table = Table("fisher_cost")
    for threads in options.threads:
        torch.set_num_threads(threads)
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(options.rounds):
            for name, run in contenders.items():
                seconds[name].append(timing.time_once(run, torch.device("cpu")))
        for name, own in seconds.items():
            median, plain = statistics.median(own), statistics.median(seconds[PLAIN])
            table.add(
                threads=threads,
                model=options.model,
                code=name,
                seconds=f"{median:.2f}",
                least=f"{min(own):.2f}",
                most=f"{max(own):.2f}",
                ratio=f"{median / plain:.2f}",
                peak_mb=f"{peaks[name]:.0f}",
                peak_ratio=f"{peaks[name] / peaks[PLAIN]:.2f}",
            )


if __name__ == "__main__":
    main()
