"""How much a run forgot, and why."""

from clkernels.analysis.bounds import forgetting_bound, gap_bound, nonconvex_gap_bound
from clkernels.analysis.features import Collapse, FeatureShift
from clkernels.analysis.metrics import accuracy_metrics
from clkernels.analysis.score_matrix import lower_is_better, score_metrics
from clkernels.analysis.tracker import ForgettingTracker

__all__ = [
    "Collapse",
    "FeatureShift",
    "ForgettingTracker",
    "accuracy_metrics",
    "forgetting_bound",
    "gap_bound",
    "lower_is_better",
    "nonconvex_gap_bound",
    "score_metrics",
]
