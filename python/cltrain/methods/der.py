"""Dark experience replay (Buzzega et al., 2020)."""

from dataclasses import dataclass

from clkernels.objective import SquaredNorm
from cltrain import LossTerm, Strategy, from_targets
from cltrain.options import Weight


class DER(Strategy):
    """Dark experience replay, of logits.

    The model stays near the logits that it gave a sample when that was stored.
    """

    @dataclass(frozen=True)
    class Options:
        alpha: Weight = 0.1
        """Weight of the distance to the stored logits."""

    name = "der"
    capture_blocker = None
    stores = stores_logits = True

    def terms(self) -> list[LossTerm]:
        return [from_targets(SquaredNorm(), self.memory.logits, self.options.alpha)]


class DERPlusPlus(DER):
    """DER++: replay of logits and labels.

    The labels are replayed on a second, independent batch.
    """

    @dataclass(frozen=True)
    class Options(DER.Options):
        beta: Weight = 0.5
        """Weight of the cross-entropy on replayed labels."""

    name = "derpp"
    capture_blocker = None

    def terms(self) -> list[LossTerm]:
        labels = from_targets(self.label_loss, self.memory.labels, self.options.beta)
        return [*super().terms(), labels]
