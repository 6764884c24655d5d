"""Plain torch in place of the ops that a trained model calls, for an exported program."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from clkernels.backends.reference import etf, ova, projection, prompts


def export_decompositions() -> dict[Any, Callable[..., Any]]:
    """A table for `ExportedProgram.run_decompositions`, after which the program needs only torch.

    It holds the ops of inference: `etf_logits`, `etf_classify`, `ova_scores`, `ova_predict`,
    `prompt_mix` and `project_keys`.
    """
    ops = torch.ops.clkernels
    return {
        ops.etf_logits.default: etf.logits,
        ops.etf_classify.default: etf.classify,
        ops.ova_scores.default: ova.scores,
        ops.ova_predict.default: ova.predict,
        ops.prompt_mix.default: _prompt_mix,
        ops.project_keys.default: projection.project_keys,
    }


def _prompt_mix(*arguments: Any) -> tuple[Tensor, ...]:
    mixed, saved = prompts.prompt_mix(prompts.Pool(*arguments))
    return mixed, *saved
