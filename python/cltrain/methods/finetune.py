"""Fine-tuning."""

from cltrain import Strategy


class FineTuning(Strategy):
    """Fine-tuning, the lower bound.

    It trains each new task by cross-entropy, and does nothing against forgetting.
    """

    name = "finetune"
    capture_blocker = None
