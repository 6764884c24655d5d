"""Scoring during training: on the test samples at any time, and on each incoming batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from clkernels.analysis import Prequential, stability_curves
from cltrain.data.samples import Samples
from cltrain.data.tasks import Task
from cltrain.strategy.base import Strategy, predictions


@torch.no_grad()
def _answers(strategy: Strategy, samples: Samples, allowed: list[int], batch_size: int) -> Tensor:
    """The predictions among those classes. The model stays in the mode that it had."""
    with strategy.context.whole.keeping_modes():
        parts = strategy.outputs(samples, batch_size)
        return torch.cat([predictions(strategy, part, [allowed])[0] for part in parts])


def score_incoming(
    strategy: Strategy, batch: Samples, state: dict[str, Any], batch_size: int
) -> None:
    """Adds a batch that has not been learned yet to `state`, which is that of a `Prequential`."""
    stream = Prequential()
    stream.load_state_dict(state)
    answers = _answers(strategy, batch, stream.seen, batch_size) if stream.seen else None
    stream.add(answers, batch.labels)
    state |= stream.state_dict()


class Anytime:
    """Counts the training samples, and scores the model when that is due."""

    def __init__(
        self, strategy: Strategy, tasks: Sequence[Task], state: dict[str, Any], batch_size: int
    ) -> None:
        """`state` is part of the run's record, and is updated in place."""
        self.strategy, self.tasks, self.state, self.batch_size = strategy, tasks, state, batch_size
        met = torch.arange(tasks[-1].new_classes.stop) < tasks[0].new_classes.start
        if "met" in state:
            met[: len(state["met"])] |= state["met"].cpu()
        state |= {"count": 0, "samples": [], "accuracy": [], "by_task": []} | state
        state["met"] = met.to(strategy.device)

    def is_due_after(self, labels: Tensor, every: int) -> bool:
        """Notes a step's samples, and says whether they have passed a multiple of `every`."""
        self.state["met"].index_fill_(0, labels, True)
        self.state["count"] += len(labels)
        return self.state["count"] % every < len(labels)

    def score(self, begun: int) -> None:
        """Adds a point to the curves. So many tasks have begun, and get a curve of their own."""
        met, hits, scored = self.state["met"], [0] * len(self.tasks), 0
        allowed = met.nonzero()[:, 0].tolist()
        for place, task in enumerate(self.tasks):
            if (known := met[task.test.labels]).any():
                samples = task.test if known.all() else task.test[known]
                answers = _answers(self.strategy, samples, allowed, self.batch_size)
                hits[place], scored = int((answers == samples.labels).sum()), scored + len(samples)
        if scored:
            self.state["samples"].append(self.state["count"])
            self.state["accuracy"].append(100 * sum(hits) / scored)
            # A class that has not come yet counts as wrong, so each curve has fixed samples.
            pairs = zip(hits, self.tasks[:begun], strict=False)
            self.state["by_task"].append([100 * right / len(task.test) for right, task in pairs])


def anytime_figures(state: dict[str, Any], after_tasks: list[Any]) -> dict[str, Any]:
    """The part of `results.json` for an `Anytime`. The rows after the tasks are evaluations too."""
    points, worst, stability = state["by_task"], None, None
    if points and None not in points:
        rows = [*points, *filter(None, after_tasks)]
        order = sorted(range(len(rows)), key=lambda place: len(rows[place]))
        curves = stability_curves(rows[place] for place in order)
        by_place = dict(zip(order, curves["worst_case_accuracy"], strict=True))
        worst = [by_place[place] for place in range(len(points))]
        stability = {key: curve[-1] for key, curve in curves.items()}
    curve = {key: state[key] for key in ("samples", "accuracy", "by_task")}
    return {"anytime": curve | {"worst_case": worst}, "stability": stability}
