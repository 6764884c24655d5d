"""Which task a call of a training loop is, and what it does with a checkpoint.

A task is known by the fingerprint of its data, and by its place among the calls. A call skips a
task that has ended, resumes one that was broken off, or begins the next.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from clkernels.integrations.upgrade import UNRECORDED, upgraded

_LOG = logging.getLogger("clkernels")


class Checkpoint:
    """A loop's checkpoint.

    Args:
        state: that of `Continual` in it.
        contents: whatever the loop needs to restore the rest.
    """

    def __init__(self, path: str, state: Mapping[str, Any], contents: Any) -> None:
        self.path, self.state, self.contents = path, upgraded(state), contents
        self.ended: list[str | None] = self.state["data"]["ended"]
        self.current: str | None = self.state["data"]["current"]
        self.steps: int = self.state["counts"][1]
        """Those of the task that it is within. It is 0 between tasks."""
        self.tasks = [*self.ended, self.current] if self.steps else self.ended


class Start(NamedTuple):
    """What a call does, and from which checkpoints it first takes the weights and the state."""

    action: Literal["skip", "resume", "begin"]
    task: int
    weights: Checkpoint | None = None
    state: Checkpoint | None = None


EndOf = Callable[[int], Checkpoint | None]
"""Finds the checkpoint that was written when the task of that number ended."""


@dataclass
class History:
    """The fingerprints of the tasks, and how far this process has come through them."""

    ended: list[str | None] = field(default_factory=list)
    current: str | None = None
    passed: int = 0
    """The tasks that this process has trained or skipped."""
    known: int = 0
    """The tasks that the last checkpoint given has ended."""
    has_weights: bool = False
    """Whether the model is known to hold the weights with which the last task ended."""
    used: dict[str, int] = field(default_factory=dict)
    """For each checkpoint that a call has skipped or resumed with, the tasks that it knew."""

    def load(self, ended: list[str | None], current: str | None) -> None:
        self.ended, self.current = list(ended), current
        self.passed, self.known, self.has_weights = len(ended), 0, False

    def note(self, start: Start, given: Checkpoint | None, data: str | None) -> None:
        """After the call has loaded what `start` names."""
        if given is not None:
            self.known = len(given.ended)
            if start.action != "begin":
                self.used[given.path] = len(given.tasks)
        if start.action != "skip":
            self.current, self.passed, self.has_weights = data, start.task, False
        elif start.state is not None:
            self.passed, self.has_weights = start.task + 1, True

    def end_task(self) -> None:
        self.ended, self.current = [*self.ended, self.current], None
        self.passed, self.has_weights = len(self.ended), True

    def has_outgrown(self, path: str) -> bool:
        return self.has_weights and path in self.used and self.used[path] <= self.passed

    def start(
        self, data: str | None, number: int | None, given: Checkpoint | None, end_of: EndOf
    ) -> Start:
        """Decides for a call with that data, which the user may have given its number."""
        if number is not None and (type(number) is not int or number < 0):
            raise ValueError(f"task must be a whole number from 0, not {number!r}")
        if number is not None and number < len(self.ended) and number < self.passed:
            return _skip(number)
        if given and self.has_outgrown(given.path) and len(given.tasks) <= self.passed:
            given = None  # A loop may give every call the path that it was started with.
        start = Start("begin", len(self.ended))
        if given is not None:
            start = self._from(given, self._place(data, number, given), end_of)
        elif len(self.ended) < self.known:
            raise ValueError(
                f"{self.known} tasks have ended, but the model is back at the end of task "
                f"{len(self.ended) - 1}: resume in every call, so that none of them is lost"
            )
        if number not in (None, start.task):
            raise ValueError(
                f"task={number} cannot begin, since task {start.task} is next: run the earlier "
                "tasks, or resume from their checkpoint"
            )
        return start

    def _place(self, data: str | None, number: int | None, given: Checkpoint) -> int | None:
        """The call's place among the checkpoint's tasks, or None for a new task."""
        if number is not None:
            return number if number < len(given.ended) + bool(given.steps) else None
        for task, stored in enumerate(given.ended):
            is_same = stored == data or None in (stored, data)
            if task >= self.passed and stored != UNRECORDED and is_same:
                return task
        task = len(given.ended)
        if not given.steps or task < self.passed:
            # This process has ended that task, so only its very data can ask for it again.
            return task if given.steps and data is not None and data == given.current else None
        if given.current == UNRECORDED:
            _LOG.warning(f"{given.path} does not know its data, which is taken to be this task's.")
        return task if given.current in (data, None, UNRECORDED) or data is None else None

    def _from(self, given: Checkpoint, place: int | None, end_of: EndOf) -> Start:
        tasks = given.tasks
        if not _begins_with(tasks, self.ended):
            raise ValueError(
                f"{given.path} lacks a task of the {len(self.ended)} that this Continual has "
                "ended, and would undo it: give a later checkpoint, or none. To go back on "
                "purpose, make a new Continual"
            )

        def end(task: int) -> Checkpoint | None:
            found = end_of(task)
            fits = found and len(found.ended) == task + 1 and _begins_with(tasks, found.ended)
            return found if fits else None

        if place is not None and place < len(given.ended):
            return _skip(place, end(place) or given)
        if place is not None:
            return Start("resume", place, given, given)
        is_at_end = len(self.ended) == len(tasks) and self.has_weights
        if not given.steps:
            source = None if is_at_end else (tasks and end(len(tasks) - 1)) or given
            return Start("begin", len(tasks), source, source)
        if len(self.ended) == len(tasks):
            return Start("begin", len(tasks), given)
        if (state := end(len(given.ended))) is None:
            raise ValueError(
                f"{given.path} is from within task {len(given.ended)}, which had other data, and "
                "that task's end is not stored beside it. Resume that task first. If this is that "
                f"task, say so with task={len(given.ended)}"
            )
        return Start("begin", len(tasks), given, state)


def _skip(task: int, source: Checkpoint | None = None) -> Start:
    _LOG.warning(f"Task {task} has ended before, and is not trained again.")
    return Start("skip", task, source, source)


def _begins_with(tasks: list[str | None], first: list[str | None]) -> bool:
    pairs = zip(tasks, first, strict=False)
    agree = all(a == b or {a, b} & {None, UNRECORDED} for a, b in pairs)
    return agree and len(first) <= len(tasks)
