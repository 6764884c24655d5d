"""The K-FAC step of one layer whose factors may be low-rank, or whose products run in bf16.

A low-rank factor has no basis for its remaining directions. So the whole gradient first takes their
step, noise included, and the top directions are then corrected. Those have more curvature, so
shrinking the step to their size leaves them with too little noise, and fresh noise makes up for it.
Each factor thus costs two thin products, with or without noise.
"""

import torch
from torch import Tensor

from clkernels.ops import linear
from clkernels.ops.kfac_eigen import is_truncated


def noise_count(a_vectors: Tensor, g_vectors: Tensor) -> int:
    """How many normal numbers `layer_step` uses."""
    height, width = (len(v) + v.shape[1] * is_truncated(v) for v in (g_vectors, a_vectors))
    return height * width


def layer_step(
    grad: Tensor,
    factor: tuple[Tensor, Tensor, Tensor],
    noise: Tensor,
    lr: Tensor,
    damping: Tensor,
    product_dtype: torch.dtype,
) -> Tensor:
    """lr·(F + λ)⁻¹·grad plus noise of covariance σ²·(F + λ)⁻¹, as a matrix [out, in].

    `noise` holds `noise_count` normal numbers of variance σ², and is overwritten.
    """
    a, g = (vectors.to(product_dtype) for vectors in factor[:2])
    thin_a, thin_g, dtype, used = is_truncated(a), is_truncated(g), noise.dtype, 0
    inverse = (factor[2].to(dtype) + damping).reciprocal_()
    rest = inverse[-1 if thin_g else 0 :, -1 if thin_a else 0 :]

    def draw(like: Tensor) -> Tensor:
        nonlocal used
        used += like.numel()
        return noise[used - like.numel() : used].view(like.shape)

    def product(left: Tensor, right: Tensor) -> Tensor:
        return linear.product(left.to(product_dtype), right.to(product_dtype))

    def correction(coordinates: Tensor, top: Tensor) -> Tensor:
        ratio = top / rest
        return draw(coordinates).mul_((top * (1 - ratio)).sqrt_()).addcmul_(coordinates, ratio - 1)

    def add_product_(total: Tensor, left: Tensor, right: Tensor, sign: int = 1) -> Tensor:
        if product_dtype is dtype:
            return linear.product(left, right, total, total, sign)
        return total.add_(product(left, right), alpha=sign)

    grad = grad if thin_g else product(g.T, grad)
    grad = grad if thin_a else product(grad, a)
    step = draw(grad).mul_(rest.sqrt()).addcmul_(grad, lr * rest)
    if thin_a and thin_g:
        rounded = step.to(product_dtype)
        by_a, by_g = product(rounded, a), product(g.T, rounded)
        corner = correction(product(g.T, by_a), inverse[:-1, :-1])
        by_a, by_g = correction(by_a, inverse[-1:, :-1]), correction(by_g, inverse[:-1, -1:])
        # The corrections of the two sides both reach into the corner, and are taken out of it.
        add_product_(add_product_(corner, by_g, a, -1), g.T, by_a, -1)
        add_product_(add_product_(step, g, by_g), add_product_(by_a, g, corner), a.T)
    elif thin_a:
        add_product_(step, correction(product(step, a), inverse[:, :-1]), a.T)
    elif thin_g:
        add_product_(step, g, correction(product(g.T, step), inverse[:-1]))
    step = step if thin_g else product(g, step)
    return step if thin_a else product(step, a.T)
