"""The multiply-adds of each product, from the arguments of torch's op or of our kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Formula = Callable[..., int]


def _product(left: Tensor, right: Tensor, *_: Any) -> int:
    return left.numel() * right.shape[-1]


def _added_product(_addend: Tensor, left: Tensor, right: Tensor, *_: Any) -> int:
    return _product(left, right)


def _convolution(result: Tensor, input: Tensor, weight: Tensor, *more: Any) -> int:
    is_transposed = more[4]
    return (input if is_transposed else result).numel() * weight.shape[1:].numel()


def _convolution_backward(grad: Tensor, input: Tensor, weight: Tensor, *more: Any) -> int:
    return _convolution(grad, input, weight, *more) * sum(more[-1][:2])


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> int:
    return query.shape[:-1].numel() * key.shape[-2] * (key.shape[-1] + value.shape[-1])


def _attention_backward(_grad: Tensor, *more: Any) -> int:
    """That of the plain formula, which keeps the weights that a fused kernel computes again."""
    return 2 * _attention(*more)


def _conv3x3_backward(grad: Tensor, input: Any, weight: Any, geometry: Any) -> int:
    asked = (input is not None) + (weight is not None)
    return asked * grad.numel() * geometry.input_shape[1] * 9


def _against_classes(features: Tensor, classes: Tensor, *_: Any) -> int:
    return features.numel() * classes.shape[0]


def _projection(keys: Tensor, basis: Tensor | None) -> int:
    return 0 if basis is None else 2 * keys.numel() * basis.shape[0]


def _matching(pool: Any, first: int) -> int:
    """The queries against the keys from `first` on, and the projection of the trained keys."""
    products = 1 if pool.attention is None else 2
    matches = products * pool.queries.shape[0] * pool.keys[:, first:].numel()
    return matches + _projection(pool.keys[:, pool.frozen :], pool.basis)


def _prompt_mix(pool: Any) -> int:
    return _matching(pool, 0) + pool.queries.shape[0] * pool.prompts.numel()


def _prompt_mix_backward(_grad: Tensor, pool: Any, _saved: Any, of_keys: bool, out: Any) -> int:
    mixing = pool.queries.shape[0] * pool.prompts[:, pool.frozen :].numel()
    return of_keys * (mixing + _matching(pool, pool.frozen)) + (out is not None) * mixing


def _gradient_squares(total: Tensor, _inputs: Tensor, grads: Tensor, *_: Any) -> int:
    return grads.numel() * total.shape[1:].numel()


def _of_arguments(formulas: dict[Any, Formula]) -> dict[Any, Formula]:
    """Most formulas have no use for the result, which comes first."""
    return {op: lambda _, *given, of=of: of(*given) for op, of in formulas.items()}


_aten = torch.ops.aten
_ATTENTIONS = [
    f"_scaled_dot_product_{kind}"
    for kind in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
]

OF_TORCH: dict[Any, Formula] = {_aten.convolution.default: _convolution} | _of_arguments(
    {_aten.convolution_backward.default: _convolution_backward}
    | {form: _product for op in (_aten.mm, _aten.bmm) for form in (op.default, op.out)}
    | {form: _added_product for op in (_aten.addmm, _aten.baddbmm) for form in (op.default, op.out)}
    | dict.fromkeys([_aten.addmm_.default, _aten.baddbmm_.default], _added_product)
    | {getattr(_aten, name).default: _attention for name in _ATTENTIONS}
    | {getattr(_aten, f"{name}_backward").default: _attention_backward for name in _ATTENTIONS}
)
"""By the op's overload. A formula takes the result, and then the positional arguments."""

OF_KERNELS: dict[str, Formula] = {
    "conv3x3": lambda result, _input, weight, *_: result.numel() * weight.shape[1:].numel()
} | _of_arguments(
    {
        "linear": _product,
        "packed_linear": lambda input, weight, _bias: input.numel() * weight.shape[0],
        "conv3x3_backward": _conv3x3_backward,
        "attention": _attention,
        "attention_backward": _attention_backward,
        "accumulate_gradient_squares_": _gradient_squares,
        "etf_logits_backward": lambda _grad, *more: _against_classes(*more),
        "project_keys": _projection,
        "prompt_mix": _prompt_mix,
        "prompt_mix_backward": _prompt_mix_backward,
        **dict.fromkeys(["etf_classify", "etf_logits"], _against_classes),
        **dict.fromkeys(["ova_scores", "ova_predict", "ova_loss"], _against_classes),
    }
)
"""The same by the name of our op. Each gives what the op's reference would be counted as."""
