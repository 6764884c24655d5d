"""What happens beside training: the clock, the display, the log, and the run's folder."""

import contextlib
import shlex
import statistics
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from cltrain.data.tasks import Task
from cltrain.errors import Notice
from cltrain.evaluation.accuracy import Anytime
from cltrain.progress import display
from cltrain.progress.loggers import Loggers
from cltrain.store import checkpoint, results
from cltrain.training import devices
from cltrain.training.learner import Learner
from cltrain.training.process import Deferred
from cltrain.training.record import Record
from cltrain.training.task_loop import Observer


class Run(Protocol):
    """What `Watch` reads of an `Experiment`."""

    learner: Learner
    record: Record
    order: torch.Generator
    steps_in_task: int | None
    origin: dict[str, Any]
    anytime: Anytime | None

    @property
    def logged_steps(self) -> int: ...

    def position(self, order: Tensor) -> dict[str, Any]: ...

    def results(self, status: str) -> dict[str, Any]: ...


class Watch(Observer):
    """Times a run, shows and logs its progress, and writes its checkpoints and results."""

    def __init__(
        self,
        run: Run,
        out: Path | None,
        signals: Deferred,
        backends: dict[str, str],
        bar: display.Progress,
        loggers: Loggers,
    ) -> None:
        self.run, self.record, self.ranks = run, run.record, run.learner.strategy.ranks
        self.out, self.signals, self.backends = out, signals, backends
        self.bar, self.loggers = bar, loggers
        self.title, self.since = "", 0.0
        self.has_trained = False
        self.pace = checkpoint.Pace(run.learner.settings.config.checkpoint_every)

    def stop_requested(self) -> bool:
        return self.signals.received is not None

    @contextlib.contextmanager
    def training(self, task: Task) -> Iterator[None]:
        self.title, self.has_trained = f"task {task.index + 1}/{len(self.record.classes)}", True
        self.row = self.bar.add_task(self.title, total=None)
        self.since = time.perf_counter()
        yield
        self._count_time()

    def progress(self, done: int, total: int, loss: float) -> None:
        description = f"{self.title}  loss {loss:.3f}"
        self.bar.update(self.row, completed=done, total=total, description=description)
        self.loggers.log(self.run.logged_steps, {"loss": loss})

    def stepped(self, labels: Tensor) -> None:
        learner, anytime = self.run.learner, self.run.anytime
        if anytime and anytime.is_due_after(labels, learner.settings.config.eval_every or 1):
            self._count_time()
            with devices.tf32(labels.device, False):
                anytime.score()
            self.since = time.perf_counter()

    def checkpoint_due(self, epochs: int) -> bool:
        return self.out is not None and self.ranks.gathered(self.pace.due_after_epoch(epochs))[0]

    def pause(self, done: int, order: Tensor) -> None:
        self._count_time()
        self.run.steps_in_task = done
        self.save(order)
        self.since = time.perf_counter()

    def runs_eagerly(self, reason: str) -> None:
        if self.record.eager != reason and self.ranks.writes:
            warnings.warn(
                f"the steps run eagerly, not as CUDA graphs: {reason}", Notice, stacklevel=2
            )
        self.record.eager = reason

    def scored(self) -> None:
        summary = {kind: statistics.fmean(rows[-1]) for kind, rows in self.record.accuracy.items()}
        if self.loggers.active:
            self.loggers.log(self.run.logged_steps, self.outcome("unfinished")["summary"])
        self.bar.remove_task(self.row)
        titles = display.accuracy_titles(self.run.learner.settings.config.scenario).items()
        figures = ", ".join(f"{title} {summary[key]:.1f}" for key, title in titles)
        self.bar.console.print(f"{self.title}: {figures}")

    def outcome(self, status: str) -> dict[str, Any]:
        self.record.note_backends(self.backends)
        return self.run.results(status)

    def save(self, order: Tensor, *, publishes: bool = False) -> None:
        """Writes a checkpoint, and then stops if a signal has asked for that.

        With `publishes`, a task has ended: results and a checkpoint are written if they are due.
        """
        if self.out is None:
            return
        stops, tasks = any(self.ranks.gathered(self.stop_requested())), len(self.record.collapse)
        due = stops or not publishes or self.ranks.gathered(self.pace.due_after_task(tasks))[0]
        if not due and tasks > self.pace.FEW_TASKS:
            return
        start, outcome = time.perf_counter(), self.outcome("unfinished")
        if due:
            self._write_checkpoint(order, outcome)
            stops = any(self.ranks.gathered(self.stop_requested()))
        if publishes:
            self.publish(outcome)
        if due and self.ranks.writes:
            self.pace.wrote(self.out, time.perf_counter() - start)
        if stops:
            self.stop()

    def stop(self) -> None:
        """Ends the run, once its checkpoint is written."""
        command = f"clkernels run --resume --out {shlex.quote(str(self.out))}"
        self.bar.console.print(f"Stopped, and saved. To go on: {command}", soft_wrap=True)
        raise KeyboardInterrupt

    def finish(self, outcome: dict[str, Any]) -> dict[str, Any]:
        if self.out is not None and self.has_trained:
            self._write_checkpoint(self.run.order.get_state(), outcome)
        return self.publish(outcome)

    def publish(self, outcome: dict[str, Any]) -> dict[str, Any]:
        if self.out is not None and self.ranks.writes:
            results.write(outcome, self.out)
        return outcome

    def _write_checkpoint(self, order: Tensor, outcome: dict[str, Any]) -> None:
        position = self.run.position(order)  # Every rank takes part in this call.
        if self.out is not None and self.ranks.writes:
            state = {"learner": self.run.learner.state_dict(), "position": position}
            checkpoint.note_if_unloadable(state["learner"]["descent"]["strategy"], "method")
            measured = {"record": vars(self.record), "results": outcome}
            checkpoint.write(self.run.origin | state | measured, self.out)

    def _count_time(self) -> None:
        self.record.train_seconds += time.perf_counter() - self.since
