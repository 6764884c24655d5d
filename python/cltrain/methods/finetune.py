from cltrain.strategy.base import Strategy


class FineTuning(Strategy):
    """The lower bound: cross-entropy on each new task, and nothing against forgetting."""
