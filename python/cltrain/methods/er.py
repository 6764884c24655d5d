from torch import Tensor

from cltrain.strategy.base import Strategy
from cltrain.strategy.step import Step
from cltrain.strategy.terms import OutputTerm, Term


class ExperienceReplay(Strategy):
    """One cross-entropy over the new and the replayed samples together."""

    stores = True

    def main_term(self) -> Term:
        return OutputTerm(self.label_loss, self.memory.joined)

    def record(self, step: Step, logits: Tensor) -> None:
        self.memory.add(step.stored.inputs, step.stored.labels)
