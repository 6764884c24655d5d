"""Training steps as CUDA graphs, captured anew in each task."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cltrain.config.settings import Config
from cltrain.engine.stepper import Descent

# Real steps of each kind before its capture. They make all that is made on first use, such as
# the optimizer's state and Triton's kernels.
_EAGER_FIRST = 2


class Recorder:
    """All that needs a GPU."""

    failure: str | None = None
    """Why a capture has failed in this process. Some versions of torch do not undo a failed
    capture in full, and never free its memory, so no other is tried."""

    @staticmethod
    def suits(device: torch.device) -> bool:
        return device.type == "cuda"

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        # The graphs never overlap, and only the loss outlives a step, so they share their memory.
        self.pool = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[list[Any]]:
        """On the stream of the capture. Yields a list that then holds any wait for the device."""
        main, mode = torch.cuda.current_stream(self.device), torch.cuda.get_sync_debug_mode()
        waits: list[Any] = []
        self.stream.wait_stream(main)
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self.stream):
            warnings.filterwarnings("always", ".*called a synchronizing")
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                main.wait_stream(self.stream)
        for own in caught:
            if "called a synchronizing" in str(own.message):
                waits.append(f"{own.filename}, line {own.lineno}")
            else:
                warnings.warn_explicit(own.message, own.category, own.filename, own.lineno)

    def capture(
        self, work: Callable[[], Tensor], generators: list[torch.Generator]
    ) -> tuple[Callable[[], None], Tensor]:
        graph = torch.cuda.CUDAGraph()
        with warnings.catch_warnings(), torch.cuda.device(self.device):
            warnings.filterwarnings("ignore", "register_generator_state")  # newer torch needs none
            for generator in generators:
                graph.register_generator_state(generator)
        default = torch.cuda.default_generators[self.device.index]
        states = [(own, own.clone_state()) for own in (default, *generators)]
        try:
            # The first is for a capture that fails. A loader's thread may pin memory meanwhile.
            with (
                torch.cuda.stream(torch.cuda.current_stream(self.device)),
                torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
            ):
                output = work()
        except RuntimeError:
            # torch 2.11 goes on allocating as if within the capture. Later ones raise here.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.device.index, self.pool)
            for generator, state in states:  # they would go on as if within the capture
                generator.graphsafe_set_state(state)
            raise
        return graph.replay, output


class _Graph(NamedTuple):
    columns: list[Tensor]
    replay: Callable[[], None]
    loss: Tensor


def obstacle(descent: Descent, config: Config) -> str | None:
    """What is known in advance to keep the steps from being captured."""
    if Recorder.failure is not None:
        return f"capturing a step failed: {Recorder.failure}"
    if config.analyze:
        return "--analyze keeps its counts on the host"
    if descent.strategy.ranks.count > 1:
        return "the ranks exchange gradients within a step"
    if not config.fused and (config.optimizer != "natural" or descent.scaler is not None):
        return "an optimizer that is not fused reads the device's values on the host"
    return descent.strategy.waits_for_device


class CapturedSteps:
    """Called as `Descent.step`. Where a capture fails, it tells why and goes on eagerly."""

    def __init__(self, descent: Descent, give_up: Callable[[str], None]) -> None:
        self.descent, self.give_up = descent, give_up
        self.recorder: Recorder | None = Recorder(descent.strategy.device)
        self.graphs: dict[Hashable, _Graph] = {}
        self.rehearsed: collections.Counter[Hashable] = collections.Counter()

    def __call__(self, *columns: Tensor) -> Tensor:
        descent = self.descent
        kind = columns[0].shape[0], descent.phase(), descent.strategy.network.uses_compiled
        if self.recorder is None:
            return descent.step(*columns)
        if kind not in self.graphs and self.rehearsed[kind] < _EAGER_FIRST:
            self.rehearsed[kind] += 1
            with self.recorder.rehearsing() as waits:
                loss = descent.step(*columns)
            if waits and self.rehearsed[kind] == _EAGER_FIRST:
                self._stop(f"a step waits for the device, in {waits[0]}")
            return loss
        if kind not in self.graphs:
            own = [column.clone() for column in columns]
            try:
                captured = self.recorder.capture(
                    lambda: descent.device_step(*own), descent.strategy.generators()
                )
            except RuntimeError as error:
                Recorder.failure = str(error).partition("\n")[0]
                self._stop(f"capturing a step failed: {Recorder.failure}")
                return descent.step(*columns)
            self.graphs[kind] = _Graph(own, *captured)
        graph = self.graphs[kind]
        for fixed, column in zip(graph.columns, columns, strict=True):
            fixed.copy_(column)
        graph.replay()
        descent.steps += 1
        return graph.loss.clone()

    def _stop(self, reason: str) -> None:
        self.recorder, self.graphs = None, {}
        self.give_up(reason)
