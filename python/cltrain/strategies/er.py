from torch import Tensor

from cltrain.strategies.base import Strategy
from cltrain.strategies.objective import OutputTerm, Term
from cltrain.strategies.step import Step


class ExperienceReplay(Strategy):
    """One cross-entropy over the new and the replayed samples together."""

    stores = True

    def main_term(self) -> Term:
        return OutputTerm(self.label_loss, self.memory.joined)

    def record(self, step: Step, logits: Tensor) -> None:
        self.memory.add(step.stored.inputs, step.stored.labels)
