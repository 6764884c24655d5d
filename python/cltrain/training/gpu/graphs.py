"""Training steps as CUDA graphs, captured anew in each task."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clkernels import torch_private
from cltrain.data import augment
from cltrain.models.sentence_encoder import SentenceEncoder
from cltrain.options.run import Config
from cltrain.training import lifecycle
from cltrain.training.stepper import Stepper

# Real steps of each kind before its capture. They make all that is made on first use, such as
# the optimizer's state and Triton's kernels.
EAGER_FIRST = 2


class Recorder:
    """Rehearses and captures steps. It holds all of this module's calls of CUDA."""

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
        """Runs the block on the capture's stream. The list then holds its waits for the device."""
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
        for warning in caught:
            if "called a synchronizing" in str(warning.message):
                waits.append(f"{warning.filename}, line {warning.lineno}")
            else:
                warnings.warn_explicit(
                    warning.message, warning.category, warning.filename, warning.lineno
                )

    def capture(
        self, work: Callable[[], Tensor], generators: list[torch.Generator]
    ) -> tuple[Callable[[], None], Tensor]:
        graph = torch.cuda.CUDAGraph()
        with warnings.catch_warnings(), torch.cuda.device(self.device):
            warnings.filterwarnings("ignore", "register_generator_state")  # newer torch needs none
            for generator in generators:
                graph.register_generator_state(generator)
        default = torch.cuda.default_generators[self.device.index]
        states = [(generator, generator.clone_state()) for generator in (default, *generators)]
        try:
            # The outer context restores the stream if the capture fails. The error mode allows a
            # loader's thread to pin memory during the capture.
            with (
                torch.cuda.stream(torch.cuda.current_stream(self.device)),
                torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
            ):
                output = work()
        except RuntimeError:
            # torch 2.11 goes on allocating as if within the capture. Later ones raise here.
            with contextlib.suppress(RuntimeError):
                torch_private.end_allocating_to_pool(self.device, self.pool)
            for generator, state in states:  # they would go on as if within the capture
                generator.graphsafe_set_state(state)
            raise
        return graph.replay, output


class _Graph(NamedTuple):
    columns: list[Tensor]
    replay: Callable[[], None]
    loss: Tensor


def capture_blocker(stepper: Stepper, config: Config) -> str | None:
    """Why the steps cannot be captured, if that is known before trying."""
    if Recorder.failure is not None:
        return f"capturing a step failed: {Recorder.failure}"
    if config.analyze:
        return "--analyze keeps its counts on the host"
    if config.augment and config.augment_policy in augment.OF_TORCHVISION:
        return "torchvision's augmentation policies run on the CPU"
    if isinstance(stepper.strategy.model, SentenceEncoder):
        return "a text encoder's passes depend on the lengths of a batch's texts"
    if stepper.strategy.ranks.count > 1:
        return "the ranks exchange gradients within a step"
    if not config.fused and (config.optimizer != "natural" or stepper.scaler is not None):
        return "an optimizer that is not fused reads the device's values on the host"
    return lifecycle.capture_blocker(stepper.objective)


class CapturedSteps:
    """Takes the place of `Stepper.step`. If a capture fails, it says why and goes on eagerly."""

    def __init__(self, stepper: Stepper, give_up: Callable[[str], None]) -> None:
        self.stepper, self.give_up = stepper, give_up
        self.recorder: Recorder | None = Recorder(stepper.strategy.device)
        self.graphs: dict[Hashable, _Graph] = {}
        self.rehearsed: collections.Counter[Hashable] = collections.Counter()

    def __call__(self, *columns: Tensor) -> Tensor:
        stepper = self.stepper
        kind = columns[0].shape[0], stepper.graph_key(), stepper.strategy.network.uses_compiled
        if self.recorder is None:
            return stepper.step(*columns)
        if kind not in self.graphs and self.rehearsed[kind] < EAGER_FIRST:
            self.rehearsed[kind] += 1
            with self.recorder.rehearsing() as waits:
                loss = stepper.step(*columns)
            if waits and self.rehearsed[kind] == EAGER_FIRST:
                self._stop(f"a step waits for the device, in {waits[0]}")
            return loss
        if kind not in self.graphs:
            inputs = [column.clone() for column in columns]
            try:
                captured = self.recorder.capture(
                    lambda: stepper.device_step(*inputs), stepper.generators()
                )
            except RuntimeError as error:
                Recorder.failure = str(error).partition("\n")[0]
                self._stop(f"capturing a step failed: {Recorder.failure}")
                # A capture changes nothing on the device, but its Python has run.
                if stepper.scaler is not None:
                    torch_private.forget_step(stepper.scaler, stepper.optimizer)
                return stepper.step(*columns)
            self.graphs[kind] = _Graph(inputs, *captured)
        graph = self.graphs[kind]
        for fixed, column in zip(graph.columns, columns, strict=True):
            fixed.copy_(column)
        graph.replay()
        stepper.steps += 1
        return graph.loss.clone()

    def _stop(self, reason: str) -> None:
        self.recorder, self.graphs = None, {}
        self.give_up(reason)
