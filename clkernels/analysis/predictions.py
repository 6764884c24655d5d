"""Measures of single predictions: the best few classes, and the accuracy along a stream."""

from typing import Any

import torch
from torch import Tensor


def in_top_k(scores: Tensor, labels: Tensor, k: int = 5) -> Tensor:
    """Whether each label is among the k best of scores [batch, classes], or all if they are fewer.

    Among equal scores, the class that `argmax` picks is always one of them.
    """
    if scores.dim() != 2 or labels.shape != scores.shape[:1] or k < 1:
        raise ValueError(
            "in_top_k needs scores [batch, classes], labels [batch] and a k of at least 1, not "
            f"{tuple(scores.shape)}, {tuple(labels.shape)} and {k}"
        )
    best = scores.topk(min(k, scores.shape[1]), sorted=False).indices
    best = torch.cat([best, scores.argmax(1, keepdim=True)], 1)
    return (best == labels[:, None]).any(1)


class Prequential:
    """The accuracy on each incoming batch before it is learned, over a whole stream.

    Give it each sample once, unaugmented and scored in eval mode, and no replayed one. A class
    becomes a possible answer only after its first batch, whose label would otherwise leak.
    """

    def __init__(self) -> None:
        self.seen: list[int] = []
        """The classes of the batches so far, in rising order."""
        self.hits = self.samples = 0

    @property
    def accuracy(self) -> float | None:
        """The percentage of right answers, or None before the first sample."""
        return 100 * self.hits / self.samples if self.samples else None

    def add(self, answers: Tensor | None, labels: Tensor) -> None:
        """Takes a batch's scores [batch, classes], or its predictions [batch] among `seen`.

        A batch without answers counts as wrong.
        """
        if labels.dim() != 1 or (answers is not None and answers.shape[:1] != labels.shape):
            raise ValueError("add needs labels [batch], and one row of answers for each")
        if answers is not None and self.seen:
            seen = torch.tensor(self.seen, device=labels.device)
            if answers.dim() == 2:
                answers = seen[answers[:, seen].argmax(1)]
            self.hits += int(((answers == labels) & torch.isin(labels, seen)).sum())
        self.samples += len(labels)
        self.seen = sorted({*self.seen, *labels.tolist()})

    def state_dict(self) -> dict[str, Any]:
        """Its counts and classes, as plain values."""
        return {"seen": self.seen, "hits": self.hits, "samples": self.samples}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` returned."""
        self.seen, self.hits, self.samples = list(state["seen"]), state["hits"], state["samples"]
