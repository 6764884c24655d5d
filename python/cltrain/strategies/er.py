from torch import Tensor

from cltrain.strategies.base import Step, Strategy
from cltrain.strategies.objective import OutputTerm, Term


class ExperienceReplay(Strategy):
    """One cross-entropy over the new and the replayed samples together."""

    def main_term(self) -> Term:
        return OutputTerm(self.label_loss, self.memory.joined)

    def record(self, step: Step, logits: Tensor) -> None:
        self.memory.add(inputs=step.stored.inputs, labels=step.stored.labels)
