"""Packed batches: mappings whose rows hold several sequences, one after the other.

`position_ids` start again at each sequence. Flash attention's `cu_seq_lens_q` and Mamba's `seq_idx`
say the same, and serve where there are no positions.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100
"""The label of what is left out, as in torch's cross-entropy."""
LABELS = ("labels", "shift_labels")
_ENDS, _LONGEST = ("cu_seq_lens_q", "cu_seq_lens_k"), ("max_length_q", "max_length_k")


def packed_lengths(batch: Any) -> list[int] | None:
    """The lengths of the sequences in all rows, or None if the batch is not packed."""
    if not isinstance(batch, Mapping) or (shape := _token_shape(batch)) is None:
        return None
    if (mask := batch.get("attention_mask")) is not None and mask.dim() == 2:
        return None  # A model of transformers then attends across the whole row.
    if (ends := batch.get(_ENDS[0])) is not None:
        return ends.flatten().diff().tolist()
    if (positions := batch.get("position_ids")) is not None and positions.shape == shape:
        restarts = positions.diff() < 1
    elif (numbers := batch.get("seq_idx")) is not None:
        restarts = numbers.diff() != 0
    else:
        return None
    starts = torch.nn.functional.pad(restarts, (1, 0), value=True).flatten().nonzero()[:, 0]
    if len(starts) == shape[0] > 1:
        return None
    return [end - start for start, end in itertools.pairwise([*starts.tolist(), shape.numel()])]


def sequences_of(batch: Mapping[str, Any], lengths: Sequence[int]) -> list[dict[str, Any]]:
    """Each sequence as a packed batch of its own, which shares the batch's memory."""
    shape, sequences = _token_shape(batch), [dict(batch) for _ in lengths]
    for key, part in batch.items():
        if not isinstance(part, Tensor) or key in (*_ENDS, "attention_mask"):
            continue
        if part.shape[:2] == shape:
            pieces = part.flatten(0, 1)[None].split(list(lengths), 1)
        elif part.shape[:1] == (len(lengths),):
            pieces = part.split(1)
        else:
            continue
        for sequence, piece in zip(sequences, pieces, strict=True):
            sequence[key] = piece
    return [_with_bounds(one, [length]) for one, length in zip(sequences, lengths, strict=True)]


def packed(sequences: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The results of `sequences_of` in one row."""
    batch = dict(sequences[0])
    for key in _tensor_keys(batch):
        dim = int(_has_tokens(sequences, key))
        batch[key] = torch.cat([sequence[key] for sequence in sequences], dim)
    return _with_bounds(batch, [_length(sequence) for sequence in sequences])


def unpacked(batch: Any) -> Any:
    """A packed batch with a row for each sequence, padded on the right. Others stay as they are."""
    if (lengths := packed_lengths(batch)) is None or len(lengths) == 1:
        return batch
    sequences, dropped = sequences_of(batch, lengths), (*_ENDS, *_LONGEST, "seq_idx")
    rows = {key: part for key, part in batch.items() if key not in (*dropped, "attention_mask")}
    for key in _tensor_keys(rows):
        parts = [sequence[key][0] for sequence in sequences]
        if _has_tokens(sequences, key):
            rows[key] = pad_sequence(parts, True, IGNORED if key in LABELS else 0)
        else:
            rows[key] = torch.stack(parts)
    places = torch.arange(max(lengths), device=rows[_token_key(rows)].device)
    return rows | {"attention_mask": (places < places.new_tensor(lengths)[:, None]).long()}


def _token_key(batch: Mapping[str, Any]) -> str:
    return "input_ids" if batch.get("input_ids") is not None else "inputs_embeds"


def _token_shape(batch: Mapping[str, Any]) -> torch.Size | None:
    tokens = batch.get(_token_key(batch))
    return tokens.shape[:2] if isinstance(tokens, Tensor) and tokens.dim() > 1 else None


def _length(sequence: Mapping[str, Any]) -> int:
    return sequence[_token_key(sequence)].shape[1]


def _tensor_keys(batch: Mapping[str, Any]) -> list[str]:
    return [
        k for k, part in batch.items() if torch.is_tensor(part) and part.dim() and k not in _ENDS
    ]


def _has_tokens(sequences: Sequence[Mapping[str, Any]], key: str) -> bool:
    return all(sequence[key].shape[:2] == (1, _length(sequence)) for sequence in sequences)


def _with_bounds(batch: dict[str, Any], lengths: list[int]) -> dict[str, Any]:
    """Rewrites the keys that say where the sequences end."""
    for key in batch.keys() & _ENDS:
        batch[key] = batch[key].new_tensor([0, *itertools.accumulate(lengths)])
    batch |= dict.fromkeys(batch.keys() & _LONGEST, max(lengths))
    if (numbers := batch.get("seq_idx")) is not None:
        counts = torch.tensor(lengths, device=numbers.device)
        batch["seq_idx"] = torch.repeat_interleave(counts).to(numbers.dtype)[None]
    return batch
