"""Experience replay."""

from cltrain.strategy import terms
from cltrain.strategy.base import Strategy
from cltrain.strategy.terms import LossTerm


class ExperienceReplay(Strategy):
    """Experience replay.

    One cross-entropy covers the new and the replayed samples together.
    """

    name = "er"
    capture_blocker = None
    stores = True

    def main_term(self) -> LossTerm:
        return terms.from_targets(self.label_loss, self.memory.joined)
