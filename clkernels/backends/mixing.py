"""The three large products of `prompt_mix`. They are plain ones, which BLAS does best.

The `out=` form of a product is never autocast.
"""

import torch
from torch import Tensor


def mix(cosines: Tensor, prompts: Tensor) -> Tensor:
    """[B, L, M] and [L, M, P, d] to [L, B, P, d]."""
    mixed = cosines.new_empty(len(prompts), len(cosines), *prompts.shape[2:])
    torch.bmm(cosines.transpose(0, 1), prompts.float().flatten(2), out=mixed.flatten(2))
    return mixed.to(prompts.dtype)


def by_cosines(grad: Tensor, prompts: Tensor, frozen: int) -> Tensor:
    """[L, B, M − frozen], from the result's gradient [L, B, P·d]."""
    trained = prompts[:, frozen:].flatten(2).to(grad.dtype)
    return torch.bmm(grad, trained.mT, out=grad.new_empty(*grad.shape[:2], trained.shape[1]))


def by_prompts(grad: Tensor, cosines: Tensor, frozen: int) -> Tensor:
    """[L, M − frozen, P·d]."""
    trained = cosines[..., frozen:].permute(1, 2, 0)
    return torch.bmm(trained, grad, out=grad.new_empty(*trained.shape[:2], grad.shape[2]))
