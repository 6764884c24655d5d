"""Timing several implementations in turn, so that a drifting machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck

OURS = "clkernels"

Contender = Callable[[], object]


@dataclass(frozen=True)
class Comparison:
    title: str
    seconds: dict[str, list[float]]

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def rows(self) -> list[dict[str, object]]:
        """One for each contender, with its quartiles, and its time over ours as the ratio."""
        rows: list[dict[str, object]] = []
        for name, seconds in self.seconds.items():
            low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
            times = {"median_ms": median, "low_ms": low, "high_ms": high}
            cells = {key: f"{1e3 * value:.4g}" for key, value in times.items()}
            ratio = f"{median / self.median(OURS):.2f}"
            rows.append({"case": self.title, "code": name, **cells, "ratio": ratio})
        return rows


def table(comparisons: list[Comparison]) -> str:
    head = ["| Case | Code | Median ms | Quartiles | Time ÷ ours |", "|---|---|--:|--:|--:|"]
    line = "| {case} | {code} | {median_ms} | {low_ms}–{high_ms} | {ratio} |"
    return "\n".join(head + [line.format(**row) for one in comparisons for row in one.rows()])


def time_once(contender: Contender, device: torch.device, calls: int = 1) -> float:
    """Seconds a call, with the host's share: on a GPU, from idle until the last kernel ends."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        contender()
    wait()
    return (time.perf_counter() - start) / calls


def calls_per_round(contenders: Mapping[str, Contender], device: torch.device) -> dict[str, int]:
    """Warms each contender up, and finds how many of its calls take 30 ms."""
    for contender in contenders.values():
        contender()
    return {name: max(1, round(0.03 / time_once(run, device))) for name, run in contenders.items()}


def at_best_product_rate(flops: int) -> Contender:
    """So many fp32 operations, as products of the shape and the library that are the quickest."""
    depth, columns, most_rows = 768, 768, 4096
    inputs, weight = torch.randn(most_rows, depth), torch.randn(columns, depth)

    def by_onednn(inputs: Tensor, weight: Tensor) -> Tensor:
        return F.conv2d(inputs[None, None].movedim(3, 1), weight[..., None, None])

    def seconds(product: Callable[..., Tensor]) -> float:
        return min(time_once(lambda: product(inputs, weight), inputs.device) for _ in range(5))

    products: list[Callable[..., Tensor]] = [F.linear, by_onednn, ck.linear]
    best = min(products, key=seconds)
    # The rows are spread evenly over the calls, so that none is small.
    rows = flops // (2 * depth * columns)
    calls = -(-rows // most_rows)
    return lambda: [best(inputs[: rows // calls], weight).shape for _ in range(calls)]


def replayed(contender: Contender) -> Contender:
    """The contender as a CUDA graph, which leaves the host's share out."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            contender()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        contender()
    return graph.replay


def with_replays(contenders: dict[str, Contender], device: torch.device) -> dict[str, Contender]:
    """On a GPU each one also as a graph, which shows the kernels without the host's share."""
    if device.type != "cuda":
        return contenders
    return contenders | {f"{name}, graph replay": replayed(run) for name, run in contenders.items()}
