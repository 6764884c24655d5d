"""The machine that a step runs on."""

import statistics
from typing import NamedTuple

import torch

from bench import timing


class Machine(NamedTuple):
    device: torch.device
    dataset: str

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def backends(self) -> list[str]:
        return ["cuda", "triton"] if self.is_gpu else ["cpu"]

    def seconds(self, call: timing.Contender) -> float:
        """The time of one call. On a GPU it is a graph's replay, without the host's share."""
        if not self.is_gpu:
            return timing.time_once(call, self.device)
        replay = timing.replayed(call)
        return statistics.median(timing.time_once(replay, self.device, 20) for _ in range(5))
