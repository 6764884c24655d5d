"""Methods that learn their features by the supervised contrastive loss."""

import itertools
from typing import Any

from torch import Tensor, nn

import clkernels as ck
from cltrain.strategy.base import Strategy, StrategyContext


class Contrastive(Strategy):
    """Has a projector from the features to the embeddings that the loss compares."""

    accepts = ()
    has_softmax = takes_texts = False
    has_class_state = True
    widths: tuple[int, ...] = (512, 128)
    """The widths of the projector's layers."""

    def __init__(self, context: StrategyContext, options: Any) -> None:
        super().__init__(context, options)
        pairs = itertools.pairwise([self.network.feature_width(), *self.widths])
        layers = [layer for pair in pairs for layer in (nn.ReLU(), nn.Linear(*pair))]
        self.projector = nn.Sequential(*layers[1:])

    def contrastive(
        self, embeddings: Tensor, labels: Tensor, anchors: Tensor | None = None
    ) -> Tensor:
        """The loss times τ/0.07, as in the authors' code, which the other weights assume."""
        temperature = self.options.temperature
        loss = ck.objective.supervised_contrastive(
            embeddings, labels, temperature=temperature, anchors=anchors
        )
        return temperature / 0.07 * loss

    def state_dict(self) -> dict[str, Any]:
        return {"projector": self.projector.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.projector.load_state_dict(state["projector"])
