"""Kernel linear discriminant analysis (Momeni et al., 2025)."""

from dataclasses import dataclass

import torch
from torch import Tensor

import clkernels as ck
from cltrain import Outputs, StrategyContext, Task
from cltrain.methods.shared import FrozenFeatures
from cltrain.options import Count, Positive


class KLDA(FrozenFeatures):
    """Streaming LDA on random Fourier features.

    They stand for the kernel exp(−γ‖f − f′‖²) of the frozen features.
    """

    @dataclass(frozen=True)
    class Options(FrozenFeatures.Options):
        width: Count = 5000
        """Random features."""
        gamma: Positive | None = None
        """γ, the paper's σ. If not given: 0.5 over the first task's mean squared distance."""
        ridge: Positive = 0.03
        """Added to the diagonal of the scatter."""
        ensemble: Count = 1
        """Average the probabilities of so many draws of the random features."""

    name = "klda"
    capture_blocker = None
    score_scale = 0.05  # Whole log-densities would make every answer certain.

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.members = [
            ck.nn.KernelLDA(
                self.network.feature_width(),
                options.width,
                gamma=options.gamma,
                ridge=options.ridge,
                generator=context.generator,
            )
            for _ in range(options.ensemble)
        ]

    def forget(self) -> None:
        for member in self.members:
            member.forget()

    def end_task(self, task: Task) -> None:
        features = self.features(task.train)
        for member in self.members:
            member.update(features, task.train.labels)

    def scores(self, outputs: Outputs) -> Tensor:
        """As in the paper, the members' softmaxes are of the scatter, and not the covariance."""
        if len(self.members) == 1:
            return self.members[0](outputs.features)
        count = self.members[0].counts.sum().float()
        each = torch.stack([member(outputs.features) / count for member in self.members])
        return count * each.log_softmax(2).logsumexp(0)

    def task_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        return self.label_loss.loss(labels, self.score_scale * self.scores(outputs))
