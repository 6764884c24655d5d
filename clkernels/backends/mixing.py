"""The three large products of `prompt_mix`, which the CPU and the GPU make alike."""

from collections.abc import Callable

from torch import Tensor

from clkernels.backends.native.product import products
from clkernels.backends.reference.prompts import Pool, Saved


def mix(cosines: Tensor, prompts: Tensor) -> Tensor:
    """[B, L, M] and [L, M, P, d] to [L, B, P, d]."""
    mixed = cosines.new_empty(len(prompts), len(cosines), *prompts.shape[2:])
    products(cosines.transpose(0, 1), prompts.float().flatten(2), mixed.flatten(2))
    return mixed.to(prompts.dtype)


def by_cosines(grad: Tensor, prompts: Tensor, frozen: int) -> Tensor:
    """[L, B, M − frozen], from the result's gradient [L, B, P·d]."""
    trained = prompts[:, frozen:].flatten(2).to(grad.dtype)
    return products(grad, trained.mT, grad.new_empty(*grad.shape[:2], trained.shape[1]))


def by_prompts(grad: Tensor, cosines: Tensor, frozen: int) -> Tensor:
    """[L, M − frozen, P·d]."""
    trained = cosines[..., frozen:].permute(1, 2, 0)
    return products(trained, grad, grad.new_empty(*trained.shape[:2], grad.shape[2]))


def gradients(
    grad: Tensor, pool: Pool, cosines: Tensor, of_keys: bool, out: Tensor | None
) -> Tensor:
    """Fills the trained part of `out` with `by_prompts`. With `of_keys`, returns `by_cosines`."""
    if out is not None:
        out.flatten(2)[:, pool.frozen :] = by_prompts(grad, cosines, pool.frozen)
    return by_cosines(grad, pool.prompts, pool.frozen) if of_keys else grad


def backward(
    key_gradients: Callable[[Tensor, Pool, Saved], tuple[Tensor, Tensor]],
    of_mixing: Callable[..., Tensor] = gradients,
) -> Callable[..., tuple[Tensor, Tensor] | None]:
    """A backend's backward: `gradients` or its own form of it, and then its kernel for the keys."""

    def run(
        grad: Tensor, pool: Pool, saved: Saved, of_keys: bool, out: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        pulled = of_mixing(grad, pool, saved.cosines, of_keys, out)
        return key_gradients(pulled, pool, saved) if of_keys and saved.fresh.numel() else None

    return run
