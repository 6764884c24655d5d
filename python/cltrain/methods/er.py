"""Experience replay."""

from cltrain import LossTerm, Strategy, from_targets


class ExperienceReplay(Strategy):
    """Experience replay.

    One cross-entropy covers the new and the replayed samples together.
    """

    name = "er"
    capture_blocker = None
    stores = True

    def main_term(self) -> LossTerm:
        return from_targets(self.label_loss, self.memory.joined)
