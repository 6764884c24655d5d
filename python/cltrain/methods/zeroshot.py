"""Classifying by the names of the classes, alone or with LDA (Wang et al., 2024)."""

from dataclasses import dataclass
from typing import Any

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
    needs_texts = True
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
        weight: Weight = 1.0
        """The factor on LDA's log-densities, once divided by the root of the features' width."""

    name = "textlda"
    capture_blocker = None

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.forget()

    def forget(self) -> None:
        self.lda = ck.nn.StreamingLDA(self.texts.width).to(self.device)

    def end_task(self, task: Task) -> None:
        super().end_task(task)
        self.lda.update(self.features(task.train), task.train.labels)

    def scores(self, outputs: Outputs) -> Tensor:
        weight = self.options.weight / self.texts.width**0.5
        return super().scores(outputs) + weight * self.lda(outputs.features)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"lda": self.lda.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.lda.load_state_dict(state["lda"])
