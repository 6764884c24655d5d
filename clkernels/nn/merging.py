"""Merging fine-tuned copies of one model. A copy's task vector is its weights less the base's."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

_RULES = "magmax", "sum", "mean"
_STATISTICS = "running_mean", "running_var"


@torch.no_grad()
def merge_models(
    base: Mapping[str, Any],
    tuned: Iterable[Mapping[str, Any]],
    *,
    rule: Literal["magmax", "sum", "mean"] = "magmax",
    scale: float = 1.0,
) -> dict[str, Any]:
    """The state dict base + scale·τ, where τ joins the task vectors of the tuned state dicts.

        merged = ck.nn.merge_models(pretrained, map(torch.load, files), scale=0.5)
        model.load_state_dict(merged)

    It changes no argument, reads `tuned` one at a time, and keeps the dtypes and devices of `base`.
    16-bit weights are merged in fp32. BatchNorm's statistics take their mean under every rule and
    scale, since a sum could make a variance negative. Integers and all else come from the last one.

    `model.state_dict()` shares the model's memory, so copy it before training goes on.

    Args:
        base: the state dict that all were fine-tuned from.
        tuned: one or more state dicts with the same keys and shapes.
        rule: "magmax" takes each entry from the task vector in which it is largest in magnitude,
            and of equals from the later (Marczak et al., 2024). "sum" is task arithmetic (Ilharco
            et al., 2023), and "mean" averages the models.
        scale: the factor on τ. MagMax's authors take 0.5.
    """
    if rule not in _RULES:
        raise ValueError(f"rule must be one of {', '.join(_RULES)}, not {rule!r}")
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")
    if isinstance(tuned, Mapping):
        raise TypeError("tuned must hold state dicts: put a single one in a list")
    joined = {
        name: torch.zeros_like(value, dtype=torch.promote_types(value.dtype, torch.float32))
        for name, value in base.items()
        if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
    }
    count, last = 0, base
    for last in tuned:
        _check_alike(base, last, count)
        count += 1
        for name, total in joined.items():
            vector = last[name].to(total) - base[name]
            if rule == "magmax" and not name.endswith(_STATISTICS):
                # A NaN wins, so that a model that has diverged cannot go unnoticed.
                wins = (vector.abs() >= total.abs()) | vector.isnan()
                torch.where(wins, vector, total, out=total)
            else:
                total += vector
    if not count:
        raise ValueError("tuned holds no state dict")
    factor = scale / count if rule == "mean" else scale
    for name, total in joined.items():
        total.mul_(1 / count if name.endswith(_STATISTICS) else factor).add_(base[name])
    return {name: _like(joined.pop(name, last[name]), value) for name, value in base.items()}


def _like(value: Any, original: Any) -> Any:
    return value.to(original, copy=True) if isinstance(original, Tensor) else value


def _check_alike(base: Mapping[str, Any], other: Mapping[str, Any], index: int) -> None:
    if odd := sorted(base.keys() ^ other.keys()):
        raise ValueError(f"only one of base and tuned[{index}] has the key {odd[0]}")
    for name, value in base.items():
        if isinstance(value, Tensor) and (shape := other[name].shape) != value.shape:
            raise ValueError(
                f"{name} has shape {tuple(shape)} in tuned[{index}], but {tuple(value.shape)} in "
                "base. Leave a head that has grown out of both"
            )
