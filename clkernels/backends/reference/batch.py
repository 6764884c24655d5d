from typing import NamedTuple

import torch
from torch import Tensor

from clkernels.backends.reference import philox


class Recipe(NamedTuple):
    mean: Tensor | None
    std: Tensor | None
    padding: int
    flip: bool
    rng: Tensor | None
    """None unless it pads or flips."""


def assemble_batch(
    images: list[Tensor], rows: list[Tensor | None], recipe: Recipe, out: Tensor
) -> None:
    pairs = list(zip(images, rows, strict=True))
    batch = torch.cat(
        [store if picks is None else _gathered(store, picks) for store, picks in pairs]
    )
    if recipe.rng is not None:
        batch = _cropped(batch, recipe.padding, recipe.flip, recipe.rng)
        recipe.rng[1:] += 1
    with torch.autocast(out.device.type, enabled=False):
        values = batch.to(torch.promote_types(out.dtype, torch.float32)) / 255
        if recipe.mean is not None:
            values -= recipe.mean.detach()[:, None, None]
        if recipe.std is not None:
            values /= recipe.std.detach()[:, None, None]
    out.copy_(values)
    if not out.is_cpu:  # where nothing has checked the rows
        parts = out.split([len(store if picks is None else picks) for store, picks in pairs])
        for part, (store, picks) in zip(parts, pairs, strict=True):
            if picks is not None:
                part.masked_fill_(
                    ((picks < 0) | (picks >= len(store))).view(-1, 1, 1, 1), torch.nan
                )


def _gathered(images: Tensor, rows: Tensor) -> Tensor:
    return images.index_select(0, rows.clamp(0, len(images) - 1))


def _cropped(batch: Tensor, padding: int, flip: bool, rng: Tensor) -> Tensor:
    count, _, height, width = batch.shape
    words = philox.words(rng, 0, philox.NOISE, 0, 4 * count).view(count, 4)
    down, across = ((words[:, :2] * (2 * padding + 1) >> 32) - padding).T[..., None]
    ys, xs = (torch.arange(side, device=batch.device) for side in (height, width))
    xs = torch.where((words[:, 2:3] >> 31) * flip > 0, xs.flip(0), xs) + across
    for dim, places in ((2, (ys + down)[:, None, :, None]), (3, xs[:, None, None, :])):
        inside = places.clamp(0, batch.shape[dim] - 1)
        batch = batch.gather(dim, inside.expand_as(batch)) * (inside == places)
    return batch
