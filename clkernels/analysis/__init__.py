"""How much a run forgot and why, and what it cost."""

from clkernels.analysis.bounds import forgetting_bound, gap_bound, nonconvex_gap_bound
from clkernels.analysis.features import Collapse, FeatureShift
from clkernels.analysis.flops import FlopCounter
from clkernels.analysis.metrics import accuracy_metrics, stability_curves
from clkernels.analysis.peak_memory import PeakMemory
from clkernels.analysis.predictions import Prequential, in_top_k
from clkernels.analysis.score_matrix import lower_is_better, score_metrics
from clkernels.analysis.tracker import ForgettingTracker

__all__ = [
    "Collapse",
    "FeatureShift",
    "FlopCounter",
    "ForgettingTracker",
    "PeakMemory",
    "Prequential",
    "accuracy_metrics",
    "forgetting_bound",
    "gap_bound",
    "in_top_k",
    "lower_is_better",
    "nonconvex_gap_bound",
    "score_metrics",
    "stability_curves",
]
