"""Knowing a sample by its contents, and finding its copies, so that a split keeps them together.

So it is recognised after it has been renamed, moved to another class, or packed into another file.
"""

import hashlib
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.data.dataset import held_out
from cltrain.data.samples import Samples


def fingerprint(contents: Any) -> int:
    """64 bits of a hash of bytes, or of a contiguous array."""
    return int.from_bytes(hashlib.sha256(contents).digest()[:8], "little", signed=True)


def of_block(inputs: Tensor) -> Tensor:
    """A fingerprint of each of the stored inputs."""
    rows = inputs.cpu().contiguous().numpy()
    return torch.from_numpy(np.fromiter(map(fingerprint, rows), np.int64, len(rows)))


def fingerprints(samples: Samples) -> Tensor:
    """A fingerprint of each sample's stored input. Streamed samples are read for it."""
    return torch.cat([torch.zeros(0, dtype=torch.int64), *map(of_block, samples.blocks())])


_THUMBNAIL = 16
# A resized or compressed copy lies nearer than this share of the usual distance in its class.
_NEAR = 0.25
_ROWS_AT_ONCE = 256


def originals_of(samples: Samples, *, near: bool) -> Tensor:
    """For each sample, the first row that holds it, or with `near`, an image much like it."""
    near = near and samples.example.dim() == 4 and not samples.example.is_complex()
    ids, thumbnails = [torch.zeros(0, dtype=torch.int64)], []
    for block in samples.blocks():
        ids.append(of_block(block))
        if near:
            sides = min(_THUMBNAIL, block.shape[2]), min(_THUMBNAIL, block.shape[3])
            grey = block.cpu().float().mean(1)
            thumbnails.append(F.adaptive_avg_pool2d(grey, sides).flatten(1).half())
    _, firsts, places = np.unique(torch.cat(ids).numpy(), return_index=True, return_inverse=True)
    links = torch.from_numpy(firsts[places])
    if thumbnails:
        small, labels = torch.cat(thumbnails), samples.labels.cpu()
        distinct = (links == torch.arange(len(links))).nonzero()[:, 0]
        order, counts = labels[distinct].argsort(stable=True), labels[distinct].bincount()
        for rows in distinct[order].split(counts.tolist()):
            links[rows] = rows[_first_alike(small[rows].float())]
    return _followed(links)


def _first_alike(thumbnails: Tensor) -> Tensor:
    own = torch.arange(len(thumbnails))
    if len(own) < 3:
        return own
    thumbnails = thumbnails - thumbnails.mean(0)
    limit = _NEAR * torch.pdist(thumbnails[:: len(own) // _ROWS_AT_ONCE + 1]).median()
    links = own.clone()
    for rows in own.split(_ROWS_AT_ONCE):
        are_near = torch.cdist(thumbnails[rows], thumbnails[: rows[-1] + 1]) < limit
        are_near[torch.arange(len(rows)), rows] = True
        links[rows] = are_near.byte().argmax(1)
    links = _followed(links)
    # Images that vary in just one way, such as brightness, form a chain and are no copies.
    return own if 2 * links.bincount().max() > max(4, len(own)) else links


def _followed(links: Tensor) -> Tensor:
    while not torch.equal(further := links[links], links):
        links = further
    return links


def held_together(labels: Tensor, originals: Tensor, rows: Tensor, share: float) -> Tensor:
    """Which of `rows`, a mask that has each one's original too, to score on."""
    leaders = rows & (originals == torch.arange(len(labels)))
    held = torch.zeros_like(rows)
    held[leaders] = torch.from_numpy(held_out(labels[leaders].numpy(), share))
    return held[originals][rows]
