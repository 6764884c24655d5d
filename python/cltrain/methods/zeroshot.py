"""Classifying by the names of the classes, alone or with LDA (Wang et al., 2024)."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain import Outputs, StrategyContext, Task
from cltrain.methods.shared import TEMPLATE, FrozenFeatures
from cltrain.options import Weight


class ZeroShot(FrozenFeatures):
    """The nearest text vector of a class's name, under SigLIP or CLIP.

    By default it learns nothing from the training images.
    """

    @dataclass(frozen=True)
    class Options(FrozenFeatures.Options):
        train_first: bool = False
        """Fine-tune the image tower on the first task before freezing it."""
        template: str = TEMPLATE
        """The sentence that a name is put into, at {}. Several, with | between, are averaged."""

    name = "zeroshot"
    capture_blocker = None
    needs_text_tower = True
    defaults = {"model": "google/siglip-base-patch16-224"}
    ops = "etf_logits", "etf_logits_backward"

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        assert context.texts is not None
        self.texts, self.vectors = context.texts, context.texts.vectors([])

    def forget(self) -> None:
        """It has gathered nothing."""

    def end_task(self, task: Task) -> None:
        # All of them, since a run that goes on may have renamed a class.
        self.vectors = self.texts.vectors(self.context.class_names[: self.seen_classes])

    def scores(self, outputs: Outputs) -> Tensor:
        return self.texts.scale * ck.etf_logits(outputs.features, self.vectors)

    def task_loss(self, outputs: Outputs, labels: Tensor) -> Tensor:
        return self.label_loss.loss(labels, self.scores(outputs))

    def state_dict(self) -> dict[str, Any]:
        return {"vectors": self.vectors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.vectors = state["vectors"]


class TextLDA(ZeroShot):
    """Zero-shot scores plus those of streaming LDA, with no training.

    The names help most where a class has few images. The order of the tasks does not matter.
    """

    @dataclass(frozen=True)
    class Options(ZeroShot.Options):
        weight: Weight = 3.0
        """The factor on LDA's part, which also grows with the images of a class. 0 is zeroshot."""

    name = "textlda"
    capture_blocker = None

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.forget()

    def forget(self) -> None:
        self.lda = ck.nn.StreamingLDA(self.texts.width).to(self.device)
        self.precision = self.lda.scatter.float()

    def end_task(self, task: Task) -> None:
        super().end_task(task)
        self.lda.update(F.normalize(self.features(task.train)), task.train.labels)
        self.precision = self.lda.precision().float()

    def scores(self, outputs: Outputs) -> Tensor:
        found = evidence(self.lda, self.precision, F.normalize(outputs.features))
        return super().scores(outputs) + self.options.weight * found

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"lda": self.lda.state_dict(), "precision": self.precision}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.lda.load_state_dict(state["lda"])
        self.precision = state["precision"]


def evidence(lda: ck.nn.StreamingLDA, precision: Tensor, features: Tensor) -> Tensor:
    """[N, classes]: −½ times the squared Mahalanobis distances, discounted for few images.

    The mean of n images is itself off by 1/n of the covariance, which would count against a rare
    class. All distances count for nothing at one image a class, and for half at eleven.
    """
    counts = lda.counts.to(features)
    nearness = lda(features) - 0.5 * (features @ precision * features).sum(1, keepdim=True)
    spare = 1 / counts.reciprocal().mean() - 1
    return nearness / (1 + 1 / counts) * (spare / (spare + 10) / len(precision) ** 0.5)
