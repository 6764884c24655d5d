"""Whether a run that is stopped and resumed ends as an unbroken one does."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cltrain.checking import attributes
from cltrain.checking.predictions import predicted
from cltrain.checking.trial import Finding, Trial
from cltrain.engine import lifecycle
from cltrain.engine.experiment import Experiment
from cltrain.engine.watch import Watch
from cltrain.output import checkpoint

# This falls within the second epoch of a trial's task.
_STEPS_BEFORE_STOP = 8


class _Stopped(Exception):
    """The run has written its checkpoint, and stops as it would on a signal."""


class _Stopping(Watch):
    """Stops a run once within each task, and once after it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.first_step = self.run.learner.stepper.steps
        self.stops_within, self.has_scored = self.run.steps_in_task is None, False

    def scored(self) -> None:
        self.has_scored = True

    def stop_requested(self) -> bool:
        steps = self.run.learner.stepper.steps - self.first_step
        return self.has_scored or (self.stops_within and steps >= _STEPS_BEFORE_STOP)

    def stop(self) -> None:
        raise _Stopped


def check(trial: Trial, unbroken: Experiment) -> Finding:
    """Compares the weights, accuracies and predictions of the two runs, bit for bit."""
    return Finding("Does a resumed run equal an unbroken one?", _fault(trial, unbroken))


def _fault(trial: Trial, unbroken: Experiment) -> str | None:
    if kinds := checkpoint.unloadable_kinds(lifecycle.state_of(unbroken.strategy)):
        return (
            f"`state_dict` holds {', '.join(kinds)}, which a checkpoint cannot load without "
            "running pickled code. Return tensors and plain values, such as a module's state dict."
        )
    resumed, lost = _stopped_and_resumed(trial)
    if _end_alike(resumed, unbroken):
        return None
    if not _end_alike(trial.run(), unbroken):
        return (
            "Even two unbroken runs with the same seed differ. Draw random numbers from torch or "
            "from `self.context.generator`, not from Python or NumPy, and keep no state in the "
            "class or in a global."
        )
    if lost:
        return (
            f"A resumed run starts with other values in {', '.join(lost)}. Return them from "
            "`state_dict`, and take them back in `load_state_dict`."
        )
    return (
        "The resumed run ends otherwise. Look for state that `state_dict` leaves out, such as what "
        "`begin_task` sets on the model, and for a `begin_epoch` that must not run twice."
    )


def _stopped_and_resumed(trial: Trial) -> tuple[Experiment, list[str]]:
    """The run as loaded from its last checkpoint, and the attributes that some resumption lost."""
    runs: list[Experiment] = []
    lost: dict[str, None] = {}

    def compare(experiment: Experiment) -> None:
        if runs:
            saved, loaded = (attributes.snapshot(run.strategy) for run in (runs.pop(), experiment))
            lost.update(dict.fromkeys(attributes.changed(saved, loaded)))
        runs.append(experiment)

    with tempfile.TemporaryDirectory() as folder:
        while True:
            with contextlib.suppress(_Stopped):
                trial.run(compare, Path(folder), _Stopping)
                return trial.run(compare, Path(folder)), list(lost)


def _end_alike(first: Experiment, second: Experiment) -> bool:
    same_bits = all(map(torch.equal, _end(first), _end(second)))
    return same_bits and first.record.accuracy == second.record.accuracy


def _end(run: Experiment) -> list[Tensor]:
    answers = predicted(run.strategy, [task.test for task in run.tasks], 64)
    return [tensor.nan_to_num() for tensor in (*run.stepper.parameters(), *answers)]
