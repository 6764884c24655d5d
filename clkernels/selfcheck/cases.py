"""Small calls of every op, whose results two backends must agree on.

A case gets `draw(*shape)`, which returns the same normal numbers on every device.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from clkernels.ops import transformer
from clkernels.ops.ascent import fisher_ascent_
from clkernels.ops.batch import assemble_batch
from clkernels.ops.batch_norm import segment_batch_norm
from clkernels.ops.convolution import conv3x3
from clkernels.ops.dots import multi_add_, multi_dot, multi_gram
from clkernels.ops.etf import etf_classify, etf_logits, etf_loss
from clkernels.ops.gradient_squares import accumulate_gradient_squares_
from clkernels.ops.kfac import kfac_ascent_
from clkernels.ops.linear import linear
from clkernels.ops.ova import ova_loss, ova_predict, ova_scores
from clkernels.ops.penalty import quadratic_penalty, quadratic_penalty_
from clkernels.ops.projection import project_keys
from clkernels.ops.prompts import prompt_mix
from clkernels.ops.reservoir import reservoir_draw, reservoir_update_
from clkernels.ops.squares import accumulate_squares_

Draw = Callable[..., Tensor]
Case = Callable[[Draw], list[Tensor]]

# Enough tensors for the table that a real model needs. The last has several chunks on every
# backend, and ends in a ragged one.
_SHAPES = [(3,), (), (5, 2), (16,), (64, 33), (17, 5, 3, 3), (35001,)]
# Both halves of the seed and of the offset have bits that a wrong cast would lose.
_RNG = [-(7 << 32) - 5, (5 << 32) + (1 << 31) + 2]
_TASK_SIZES = [20, 20, 1, 29]


def _ascent(draw: Draw) -> list[Tensor]:
    updates = []
    for normalize, temperature in itertools.product((False, True), (0.0, 0.3)):
        params, grads, fishers = ([draw(*shape) for shape in _SHAPES] for _ in range(3))
        grads[4] = draw(64 * 33 + 1)[1:].view(64, 33)  # not aligned
        saved = [torch.zeros_like(param) for param in params]
        rng = torch.tensor(_RNG, device=params[0].device)
        fisher_ascent_(
            params,
            grads,
            [fisher.abs() for fisher in fishers],
            # One that changes within a CUDA graph lies on the device.
            lr=-0.7 if temperature else torch.tensor(-0.7, device=rng.device),
            damping=0.5,
            temperature=temperature,
            rng=rng,
            saved=saved,
            normalize=normalize,
        )
        updates += [_flat(params) - _flat(saved), rng]
    return updates


def _squares(draw: Draw) -> list[Tensor]:
    totals = [draw(*shape).float() for shape in _SHAPES]
    accumulate_squares_(totals, [draw(11, *shape) for shape in _SHAPES])
    return totals


def _gradient_squares(draw: Draw) -> list[Tensor]:
    linear, convolution = draw(80, 48).float(), draw(70, 13, 3, 3).float()
    accumulate_gradient_squares_(linear, draw(3, 20, 48), draw(3, 20, 80))
    images, grads = draw(2, 13, 7, 6), draw(2, 70, 4, 3)
    accumulate_gradient_squares_(convolution, images, grads, stride=2, padding=1)
    return [linear, convolution]


def _kfac_ascent(draw: Draw) -> list[Tensor]:
    params, grads = ([draw(17, 5, 3, 3), *(draw(24, 33) for _ in range(5))] for _ in range(2))
    # Any matrices will do here, and unlike eigenvectors they are the same on every device.
    shapes = [(len(param), param[0].numel()) for param in params]
    factors = [(draw(n, n) / n**0.5, draw(m, m) / m**0.5, draw(m, n).abs()) for m, n in shapes]
    before, rng = [param.clone() for param in params], torch.tensor(_RNG, device=params[0].device)
    kfac_ascent_(params, grads, factors, lr=0.7, damping=0.5, rng=rng)
    return [param - old for param, old in zip(params, before, strict=True)]


def _lists(draw: Draw, count: int) -> list[list[Tensor]]:
    """Of positive numbers, so that no sum cancels."""
    return [[draw(*shape).abs() for shape in _SHAPES] for _ in range(count)]


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _added_penalty(draw: Draw) -> list[Tensor]:
    grads, params, anchors, fishers = _lists(draw, 4)
    return [quadratic_penalty_(grads, params, anchors, fishers, weight=0.37), _flat(grads)]


def _penalty_gradient(draw: Draw) -> list[Tensor]:
    params, anchors, fishers = _lists(draw, 3)
    value = quadratic_penalty([param.requires_grad_() for param in params], anchors, fishers)
    return [_flat(torch.autograd.grad(value, params))]


def _add(draw: Draw) -> list[Tensor]:
    sums, addends = _lists(draw, 2)
    multi_add_(sums, addends, alpha=torch.tensor(-0.37, device=sums[0].device))
    return [_flat(sums)]


def _features(draw: Draw) -> list[tuple[Tensor, Tensor]]:
    """Features and vertices, for a training batch and for a large one."""
    sizes = (33, 200), (300, 208)  # only a multiple of 16 is loaded 16 bytes at a time
    return [(draw(*size).requires_grad_(), draw(70, size[1]) / size[1] ** 0.5) for size in sizes]


def _etf_loss(draw: Draw) -> list[Tensor]:
    outputs = []
    for features, vertices in _features(draw):
        labels = torch.arange(len(features), device=features.device) % len(vertices)
        loss = etf_loss(features, vertices, labels, draw(*features.shape), align=2, distill=3)
        outputs += [loss, *torch.autograd.grad(100 * loss, features)]
    return outputs


def _etf_classify(draw: Draw) -> list[Tensor]:
    # Whole numbers have exact products, so the winners must agree exactly, ties included.
    pairs = [(x.detach().round(), (20 * e).round()) for x, e in _features(draw)]
    return [etf_classify(x, e, mask=draw(len(x), len(e)) > 0) for x, e in pairs]


def _etf_logits(draw: Draw) -> list[Tensor]:
    return [etf_logits(*pair) for pair in _features(draw)]


def _etf_logits_backward(draw: Draw) -> list[Tensor]:
    pairs = [(etf_logits(x, e), x) for x, e in _features(draw)]
    return [torch.autograd.grad(out, x, draw(*out.shape).float())[0] for out, x in pairs]


def _basis(draw: Draw, width: int = 200) -> Tensor:
    return draw(32 if width % 16 == 0 else 21, width) / width**0.5


def _project_keys(draw: Draw) -> list[Tensor]:
    return [project_keys(x, _basis(draw, x.shape[1])) for x, _ in _features(draw)]


def _prompt_mix(draw: Draw) -> list[Tensor]:
    outputs = []
    for attends in (False, True):
        keys, prompts = draw(3, 14, 200).requires_grad_(), draw(3, 14, 2, 200).requires_grad_()
        attention = draw(3, 14, 200).requires_grad_() if attends else None
        mixed = prompt_mix(
            draw(33, 200), keys, prompts, basis=_basis(draw), attention=attention, frozen=9
        )
        trained = [tensor for tensor in (keys, prompts, attention) if tensor is not None]
        outputs += [mixed, *torch.autograd.grad(mixed, trained, draw(*mixed.shape))]
    return outputs


def _ova_heads(draw: Draw) -> list[tuple[Tensor, Tensor]]:
    return [(x, (draw(70, 2, x.shape[1]) / 20).requires_grad_()) for x, _ in _features(draw)]


def _ova_scores(draw: Draw) -> list[Tensor]:
    return [ova_scores(*head, _TASK_SIZES) for head in _ova_heads(draw)]


def _ova_loss(draw: Draw) -> list[Tensor]:
    outputs = []
    for head in _ova_heads(draw):
        loss = ova_loss(*head, torch.arange(len(head[0]), device=head[0].device) % 70)
        outputs += [loss, *torch.autograd.grad(100 * loss, head)]
    return outputs


def _ova_predict(draw: Draw) -> list[Tensor]:
    # TF32 holds these numbers exactly, so it cannot change a winner.
    heads = [((4 * x).round(), (256 * w).round() / 256) for x, w in _ova_heads(draw)]
    return [ova_predict(x, w, draw(len(x), 70) / 9, _TASK_SIZES) for x, w in heads]


def _assemble(draw: Draw) -> list[Tensor]:
    values = draw(9, 3, 33, 20)
    images, device = (40 * values.float() + 128).clamp(0, 255).byte(), values.device
    return [
        assemble_batch(
            [images, images.contiguous(memory_format=torch.channels_last)],
            [None, torch.tensor([8, 0, 3], device=device)],
            mean=(0.4, 0.5, 0.6),
            std=(0.2, 0.3, 0.4),
            padding=4,
            flip=True,
            rng=torch.tensor(_RNG, device=device),
            dtype=values.dtype,
            memory_format=layout,
        )
        for layout in (torch.contiguous_format, torch.channels_last)
    ]


def _batch_norm(draw: Draw) -> list[Tensor]:
    outputs = []
    # The first has the channels and the positions of a ResNet, which move 16 bytes at a time.
    for layout, adds, channels, image in (
        (torch.channels_last, True, 64, (4, 4)),
        (torch.contiguous_format, False, 20, (7, 6)),
    ):
        inputs, residual, grad = (
            draw(9, channels, *image).contiguous(memory_format=layout).requires_grad_()
            for _ in range(3)
        )
        weight, bias = (draw(channels).float().requires_grad_() for _ in range(2))
        batches = torch.tensor(3, device=inputs.device)
        running = draw(channels).float(), draw(channels).float().abs(), batches
        options: dict[str, Any] = {"residual": residual, "momentum": None} if adds else {}
        output = segment_batch_norm(inputs, [6, 1, 2], weight, bias, *running, relu=True, **options)
        trained = [inputs, weight, bias, *[residual] * adds]
        outputs += [output, *running, *torch.autograd.grad(output, trained, grad)]
    return outputs


def _convolution(draw: Draw) -> list[Tensor]:
    outputs = []
    for stride, layout in ((1, torch.channels_last), (2, torch.contiguous_format)):
        images = draw(3, 21, 9, 14).contiguous(memory_format=layout).requires_grad_()
        weight = draw(70, 21, 3, 3).requires_grad_()
        output = conv3x3(images, weight, draw(70), stride=stride)
        outputs += [output, *torch.autograd.grad(output, [images, weight], draw(*output.shape))]
    return outputs


def _linear(draw: Draw) -> list[Tensor]:
    operands = [draw(*shape).requires_grad_() for shape in ((3, 19, 800), (70, 800), (70,))]
    output = linear(*operands)
    return [output, *torch.autograd.grad(output, operands, draw(*output.shape))]


def _attention(draw: Draw) -> list[Tensor]:
    query, key, value = (draw(2, 3, count, 24).float().requires_grad_() for count in (17, 21, 21))
    output = transformer.attention(query, key, value)
    return [output, *torch.autograd.grad(output, [query, key, value], draw(*output.shape).float())]


def _gelu(draw: Draw) -> list[Tensor]:
    output = transformer.gelu(inputs := (3 * draw(1001).float()).requires_grad_())
    return [output, *torch.autograd.grad(output, inputs, draw(1001).float())]


def _insert(draw: Draw) -> list[Tensor]:
    stores = [draw(20, 1040), draw(20, 3)]
    state = torch.tensor([*_RNG, 0], device=stores[0].device)
    for count in (7, 150, 33):
        reservoir_update_(stores, [draw(count, 1040), draw(count, 3)], state)
    return [*stores, state]


def _draw_rows(draw: Draw) -> list[Tensor]:
    state = torch.tensor([*_RNG, 500], device=draw(1).device)
    return [reservoir_draw(state, 200, 150), reservoir_draw(state, 1000, 15), state]


CASES: dict[str, Case] = {
    "assemble_batch": _assemble,
    "segment_batch_norm": _batch_norm,
    "segment_batch_norm_backward": _batch_norm,
    "reservoir_update_": _insert,
    "reservoir_draw": _draw_rows,
    "fisher_ascent_": _ascent,
    "accumulate_squares_": _squares,
    "accumulate_gradient_squares_": _gradient_squares,
    "kfac_ascent_": _kfac_ascent,
    "quadratic_penalty": lambda draw: [quadratic_penalty(*_lists(draw, 3))],
    "quadratic_penalty_": _added_penalty,
    "quadratic_penalty_backward": _penalty_gradient,
    "multi_dot": lambda draw: [multi_dot(*_lists(draw, 2))],
    "multi_gram": lambda draw: [multi_gram(_lists(draw, count)) for count in (2, 5)],
    "multi_add_": _add,
    "etf_loss": _etf_loss,
    "etf_classify": _etf_classify,
    "etf_logits": _etf_logits,
    "etf_logits_backward": _etf_logits_backward,
    "project_keys": _project_keys,
    "prompt_mix": _prompt_mix,
    "prompt_mix_backward": _prompt_mix,
    "ova_scores": _ova_scores,
    "ova_loss": _ova_loss,
    "ova_predict": _ova_predict,
    "conv3x3": _convolution,
    "conv3x3_backward": _convolution,
    "linear": _linear,
    "attention": _attention,
    "attention_backward": _attention,
    "gelu": _gelu,
}

WITH_PRODUCTS = {
    _gradient_squares,
    _kfac_ascent,
    _etf_logits,
    _etf_logits_backward,
    _project_keys,
    _prompt_mix,
    _ova_scores,
    _ova_loss,
}
"""The cases whose results TF32 rounds, where torch allows it."""
