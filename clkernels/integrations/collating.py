"""Taking collated batches apart, and joining their samples in new batches.

A piece is a batch of one sample. A batch whose parts differ in their first dimension cannot be
taken apart, and is one piece. Only text in the layout of transformers is padded; other pieces join
those of their own shape, since only their collator would know how to pad them.
"""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels.curvature import packing
from clkernels.curvature.batches import map_parts, tensors_of
from clkernels.curvature.packing import IGNORED, LABELS

_IDS = ("input_ids", "decoder_input_ids")
_MASKS = ("attention_mask", "decoder_attention_mask", "completion_mask", "special_tokens_mask")
_PADDED = (*_IDS, *_MASKS, *LABELS, "token_type_ids", "position_ids")


class Pieces(NamedTuple):
    """The pieces of one batch, which are made only when they are asked for."""

    sizes: list[int]
    """The number of samples in each."""
    make: Callable[[int], Any]


def pieces_of(batch: Any) -> Pieces:
    if lengths := _packed_lengths(batch):
        sequences = packing.sequences_of(batch, lengths)
        return Pieces([1] * len(lengths), lambda number: _like(batch, sequences[number]))
    if (rows := _rows(batch)) is None:
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        first = next(part for part in tensors_of([labels, batch]) if part.dim())
        return Pieces([len(first)], lambda _: batch)

    def make(row: int) -> Any:
        return _zip(lambda own: own[0][row : row + 1] if _has_rows(own[0]) else own[0], [batch])

    return Pieces([1] * rows, make)


def form_of(piece: Any) -> str | None:
    """Equal for pieces that can be joined, and None for one that stays alone."""
    if _packed_lengths(piece):
        return f"packed {list(piece)}"
    if _rows(piece) != 1:
        return None

    def describe(own: Sequence[Any]) -> str:
        if isinstance(part := own[0], Tensor) and part.dim():
            return f"{part.dtype} {tuple(part.shape)}"
        return "rows" if _has_rows(part) else repr(part)

    return repr(
        _zip(
            describe,
            [dict(piece) | dict.fromkeys(keys) if (keys := _padded_keys(piece)) else piece],
        )
    )


def joined(pieces: Sequence[Any], pad_token: int) -> Any:
    """One batch from pieces of one form."""
    if _packed_lengths(first := pieces[0]):
        return _like(first, packing.packed(pieces))
    if keys := _padded_keys(first):
        return _like(first, _trimmed(_zip(_stacked, _padded(pieces, keys, pad_token))))
    return _zip(_stacked, pieces)


def copied_to(batch: Any, device: torch.device) -> Any:
    """A copy that a training step may change in place."""
    return map_parts(
        lambda part: part.detach().to(device, copy=True) if isinstance(part, Tensor) else part,
        batch,
    )


def _packed_lengths(batch: Any) -> list[int] | None:
    """A batch with a mask between its sequences keeps its rows, which that mask fits."""
    masked = isinstance(batch, Mapping) and batch.get("attention_mask") is not None
    return None if masked else packing.packed_lengths(batch)


def _zip(function: Callable[[Sequence[Any]], Any], batches: Sequence[Any]) -> Any:
    """Applies the function to the like parts of the batches. A list without tensors is one part."""
    if isinstance(first := batches[0], Mapping):
        return _like(first, {key: _zip(function, [own[key] for own in batches]) for key in first})
    if isinstance(first, list | tuple) and tensors_of(first):
        parts = [_zip(function, own) for own in zip(*batches, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    return function(batches)


def _like(batch: Mapping[str, Any], parts: dict[str, Any]) -> Any:
    if not isinstance(batch, MutableMapping):
        return parts
    mapping = copy.copy(batch)
    mapping.update(parts)
    return mapping


def _has_rows(part: Any) -> bool:
    return isinstance(part, list | tuple) or bool(getattr(part, "ndim", 0))


def _rows(batch: Any) -> int | None:
    """The first dimension of all parts, if they have the same."""
    if not any(part.dim() for part in tensors_of(batch)):
        raise TypeError(
            f"a {type(batch).__name__} cannot be stored as a batch: give tensors with a row for "
            "each sample, alone or in tuples, lists and mappings"
        )
    sizes: set[int | None] = set()

    def note(own: Sequence[Any]) -> None:
        if _has_rows(part := own[0]):
            sizes.add(len(part) if isinstance(part, Tensor | list | tuple) else None)

    _zip(note, [batch])
    return sizes.pop() if len(sizes) == 1 else None


def _stacked(parts: Sequence[Any]) -> Any:
    if not _has_rows(first := parts[0]):
        return first
    if isinstance(first, Tensor):
        return torch.cat(list(parts))
    return type(first)(row for part in parts for row in part)


def _padded_keys(piece: Any) -> list[str]:
    def is_text(key: str) -> bool:
        return isinstance(piece.get(key), Tensor) and piece[key].dim() == 2

    if not (isinstance(piece, Mapping) and is_text("input_ids") and is_text("attention_mask")):
        return []
    return [key for key in _PADDED if is_text(key) and not piece[key].is_floating_point()]


def _padded(pieces: Sequence[Any], keys: list[str], pad_token: int) -> list[dict[str, Any]]:
    """On the side and with the token that the collator was seen to use."""
    masks = [piece["attention_mask"] for piece in pieces]
    on_left = any(not mask[0, 0] for mask in masks)
    seen = torch.cat([piece["input_ids"][piece["attention_mask"] == 0] for piece in pieces])
    values = dict.fromkeys(_IDS, int(seen[0]) if len(seen) else pad_token)
    values |= dict.fromkeys(LABELS, IGNORED)
    padded = [dict(piece) for piece in pieces]
    for key in keys:
        lengths = [piece[key].shape[1] for piece in pieces]
        left = on_left and lengths == [mask.shape[1] for mask in masks]
        for piece, length in zip(padded, lengths, strict=True):
            sides = (max(lengths) - length, 0) if left else (0, max(lengths) - length)
            piece[key] = F.pad(piece[key], sides, value=values.get(key, 0))
    return padded


def _trimmed(batch: dict[str, Any]) -> dict[str, Any]:
    """Without the outer columns that are padding in every row."""
    mask = batch["attention_mask"]
    aligned = [k for k, p in batch.items() if torch.is_tensor(p) and p.shape[:2] == mask.shape]
    used = mask != 0
    for key in set(aligned) & set(LABELS):
        if batch[key].dim() == 2:
            used = used | (batch[key] != IGNORED)
    if not (set(aligned) <= set(_padded_keys(batch)) and used.any()):
        return batch
    columns = used.any(0).nonzero()[:, 0].tolist()
    return batch | {k: batch[k][:, columns[0] : columns[-1] + 1].contiguous() for k in aligned}
