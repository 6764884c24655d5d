"""Fused kernels for continual learning, as torch custom ops."""

from clkernels import analysis, curvature, integrations, nn, objective, optim
from clkernels.nn.basis import extend_basis
from clkernels.nn.geometry import etf_basis, etf_vertices, grow_etf_basis
from clkernels.ops.ascent import fisher_ascent_
from clkernels.ops.batch import assemble_batch
from clkernels.ops.convolution import conv3x3
from clkernels.ops.dispatch import (
    BackendError,
    FallbackWarning,
    explain_backends,
    record_backends,
    use_backend,
)
from clkernels.ops.dots import multi_add_, multi_dot, multi_gram
from clkernels.ops.etf import etf_classify, etf_logits, etf_loss
from clkernels.ops.exporting import export_decompositions
from clkernels.ops.gradient_squares import accumulate_gradient_squares_
from clkernels.ops.kfac import kfac_ascent_, kronecker_factor
from clkernels.ops.linear import linear
from clkernels.ops.ova import ova_loss, ova_predict, ova_scores
from clkernels.ops.penalty import quadratic_penalty, quadratic_penalty_
from clkernels.ops.projection import project_keys
from clkernels.ops.prompts import prompt_mix
from clkernels.ops.squares import accumulate_squares_
from clkernels.selfcheck import KernelCheck, check_calls, check_kernels

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "FallbackWarning",
    "KernelCheck",
    "accumulate_gradient_squares_",
    "accumulate_squares_",
    "analysis",
    "assemble_batch",
    "check_calls",
    "check_kernels",
    "conv3x3",
    "curvature",
    "etf_basis",
    "etf_classify",
    "etf_logits",
    "etf_loss",
    "etf_vertices",
    "explain_backends",
    "export_decompositions",
    "extend_basis",
    "fisher_ascent_",
    "grow_etf_basis",
    "integrations",
    "kfac_ascent_",
    "kronecker_factor",
    "linear",
    "multi_add_",
    "multi_dot",
    "multi_gram",
    "nn",
    "objective",
    "optim",
    "ova_loss",
    "ova_predict",
    "ova_scores",
    "project_keys",
    "prompt_mix",
    "quadratic_penalty",
    "quadratic_penalty_",
    "record_backends",
    "use_backend",
]
