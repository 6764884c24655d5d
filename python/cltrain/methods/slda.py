"""Streaming linear discriminant analysis (Hayes and Kanan, 2020)."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

import clkernels as ck
from cltrain import Outputs, StrategyContext, Task
from cltrain.methods.shared import FrozenFeatures
from cltrain.options import Share


class StreamingLDA(FrozenFeatures):
    """Streaming LDA on frozen features.

    It keeps each class's mean and one shared covariance, which equal those of one fit to all data.
    """

    @dataclass(frozen=True)
    class Options(FrozenFeatures.Options):
        shrinkage: Share | None = None
        """The identity's share in the covariance. If not given: the data chooses it."""

    name = "slda"
    capture_blocker = None

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.lda = ck.nn.StreamingLDA(self.network.feature_width(), options.shrinkage)
        if options.shrinkage is None:  # Whole log-densities would make every answer certain.
            self.score_scale = self.network.feature_width() ** -0.5

    def forget(self) -> None:
        self.lda = ck.nn.StreamingLDA(len(self.lda.scatter), self.lda.shrinkage).to(self.device)

    def end_task(self, task: Task) -> None:
        self.lda.update(self.features(task.train), task.train.labels)

    def scores(self, outputs: Outputs) -> Tensor:
        return self.lda(outputs.features)

    def task_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        return self.label_loss.loss(labels, self.score_scale * self.scores(outputs))

    def state_dict(self) -> dict[str, Any]:
        return {"lda": self.lda.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lda.load_state_dict(state["lda"])
