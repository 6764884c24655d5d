"""Classes that a vision-language run knows only by their names, beside those that it has learned.

As in RAIL (Xu et al., 2024), the text vectors decide whether a sample is of a learned class, and
the method decides of which.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import clkernels as ck
from cltrain.errors import InputError
from cltrain.models import text_tower
from cltrain.options import fields
from cltrain.strategy.base import outputs_of
from cltrain.strategy.terms import Batch
from cltrain.training.learner import Learner


@dataclass(frozen=True)
class _Options:
    classes: tuple[str, ...] = ()


def new_names(given: Iterable[str] | str, known: Sequence[str]) -> list[str]:
    """The names that are not known yet, whatever their case. One text is cut at its commas."""
    by_words: dict[str, str] = {}
    for name in fields.build(_Options, {"classes": given}).classes:
        by_words.setdefault(_words(name), name)
    old = {"", *map(_words, known)}
    return [name for words, name in by_words.items() if words not in old]


def _words(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


class AddedClasses(nn.Module):
    """From features to the added classes' logits, where that of the best learned class is 0."""

    def __init__(self, learner: Learner, names: Sequence[str], usual: Tensor | None) -> None:
        """`names` start with the learned classes, and `usual` is the calibration's `near_texts`."""
        super().__init__()
        strategy, texts = learner.strategy, learner.strategy.context.texts
        if texts is None:
            raise InputError(
                "classes can be added by name only to a run on SigLIP or CLIP whose own classes "
                "have names in words, and whose method uses the model's own head"
            )
        with torch.no_grad():
            strategy.context.whole.eval()
            width = outputs_of(strategy, Batch.unlabelled(strategy.network.example))[1].shape[1]
        if width != texts.width or strategy.network.head is not learner.model.head:
            raise InputError(
                f"{learner.settings.config.method} has features of its own, which cannot be "
                "compared with text vectors, so no class can be added by name"
            )
        self.learned, self.scale = strategy.past_classes, texts.scale
        text_tower.check_names(names[self.learned :], "--classes")
        self.familiarity = ck.nn.Familiarity(texts.vectors(names), usual).to(strategy.device)

    def forward(self, features: Tensor) -> Tensor:
        cosines = self.familiarity.cosines(features)
        best = cosines[:, : self.learned].amax(1, keepdim=True)
        return self.scale * (cosines[:, self.learned :] - best)

    def confidence(self, features: Tensor, of_learned: Tensor) -> Tensor:
        """For a sample of an added class: whether its name fits as well as names usually do."""
        return torch.where(self(features).amax(1) > 0, self.familiarity(features), of_learned)
