"""`--eval-every`: the accuracy at any time, on the classes that training has met so far."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cltrain.data.tasks import Task
from cltrain.strategy.base import Strategy, predictions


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
        state |= {"count": 0, "samples": [], "accuracy": []} | state
        state["met"] = met.to(strategy.device)

    def is_due_after(self, labels: Tensor, every: int) -> bool:
        """Notes a step's samples, and says whether they have passed a multiple of `every`."""
        self.state["met"].index_fill_(0, labels, True)
        self.state["count"] += len(labels)
        return self.state["count"] % every < len(labels)

    @torch.no_grad()
    def score(self) -> None:
        """Adds a point to the curve. It leaves the model in the mode that it had."""
        strategy, met = self.strategy, self.state["met"]
        modes = [(module, module.training) for module in strategy.model.modules()]
        allowed, hits = [met.nonzero()[:, 0].tolist()], []
        for task in self.tasks:
            if (known := met[task.test.labels]).any():
                samples = task.test if known.all() else task.test[known]
                parts = strategy.outputs(samples, self.batch_size)
                answers = torch.cat([predictions(strategy, part, allowed)[0] for part in parts])
                hits.append(answers == samples.labels)
        for module, training in modes:
            module.training = training
        if hits:
            self.state["samples"].append(self.state["count"])
            self.state["accuracy"].append(100 * int(torch.cat(hits).sum()) / sum(map(len, hits)))
