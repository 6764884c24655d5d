"""Choosing each sample's class, among each of several ranges of classes."""

from collections.abc import Sequence

from torch import Tensor

import clkernels as ck


def best_within(scores: Tensor, allowed: Sequence[range]) -> list[Tensor]:
    """The class with the highest score."""
    return [scores[:, some.start : some.stop].argmax(1) + some.start for some in allowed]


def nearest_within(features: Tensor, vertices: Tensor, allowed: Sequence[range]) -> list[Tensor]:
    """The class whose vertex has the highest cosine with the features."""
    return [
        ck.etf_classify(features, vertices[some.start : some.stop]) + some.start for some in allowed
    ]
