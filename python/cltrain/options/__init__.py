"""A run's options, presets and sweep files. It loads no torch.

It exports the types for a method's `Options`, each of which refuses a value outside its range.
"""

from cltrain.options.fields import Count, Even, Fraction, Positive, Share, Size, Weight
from cltrain.options.run import FisherKind, FisherOptions, Unit

__all__ = [
    "Count",
    "Even",
    "FisherKind",
    "FisherOptions",
    "Fraction",
    "Positive",
    "Share",
    "Size",
    "Unit",
    "Weight",
]
