"""`nn.MultiheadAttention` with its projections as linear calls that can be tapped."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
_PARTS = ("query", "key", "value")


def attention_in_parts(
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor], *args: Any, **kwargs: Any
) -> Any:
    """`F.multi_head_attention_forward`, whose own projections are replaced by identities.

    That costs their products a second time, and keeps every option of the function.
    """
    given = _SIGNATURE.bind(*args, **kwargs).arguments
    if given["query"].dim() != 3:
        return F.multi_head_attention_forward(*args, **kwargs)

    def project(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return linear(inputs.transpose(0, 1), weight, bias).transpose(0, 1)  # samples first

    bias, packed, projected = given["in_proj_bias"], dict[int, Tensor](), {}
    for index, part in enumerate(_PARTS):
        inputs = given[part]
        if given.get("use_separate_proj_weight"):
            projected[part] = project(inputs, given[f"{part[0]}_proj_weight"], None)
            if bias is not None:
                projected[part] = _plus(linear, projected[part], bias, index)
            continue
        if id(inputs) not in packed:
            packed[id(inputs)] = project(inputs, given["in_proj_weight"], bias)
        projected[part] = packed[id(inputs)].chunk(3, -1)[index]
    weight = given["out_proj_weight"]
    identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
    plain = {f"{part}_proj_weight": identity for part in ("q", "k", "v", "out")}
    unused = dict.fromkeys(("in_proj_weight", "in_proj_bias", "out_proj_bias"))
    mixed, attention = F.multi_head_attention_forward(
        **{**given, **projected, **plain, **unused, "use_separate_proj_weight": True}
    )
    return project(mixed, weight, given["out_proj_bias"]), attention


def _plus(linear: Callable[..., Tensor], outputs: Tensor, bias: Tensor, index: int) -> Tensor:
    """Adds a third of the packed bias, which a linear call of zeros repeats for each sample."""
    zeros = bias.new_zeros(outputs.shape[1], 1)
    return outputs + linear(zeros, bias.new_zeros(len(bias), 1), bias).chunk(3, -1)[index]
