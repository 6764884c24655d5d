from torch import Tensor

from clkernels.objective import SquaredNorm
from cltrain.config.options import DEROptions, DERPlusPlusOptions
from cltrain.strategy.base import Strategy
from cltrain.strategy.step import Step
from cltrain.strategy.terms import OutputTerm, Term


class DER(Strategy):
    """Dark Experience Replay (Buzzega et al., 2020): stay near the logits that were stored."""

    options: DEROptions
    stores = True

    def terms(self) -> list[Term]:
        return [OutputTerm(SquaredNorm(), self.memory.logits, weight=self.options.alpha)]

    def record(self, step: Step, logits: Tensor) -> None:
        self.store_with_logits(step, logits)


class DERPlusPlus(DER):
    """Dark Experience Replay++: also replay labels, on a second, independent batch."""

    options: DERPlusPlusOptions

    def terms(self) -> list[Term]:
        labels = OutputTerm(self.label_loss, self.memory.labels, weight=self.options.beta)
        return [*super().terms(), labels]
