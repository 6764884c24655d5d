"""A transformer that makes one vector of each text, with a linear head on it.

It takes token ids [texts, width] that are filled up with `PADDING`. The texts go through the
transformer in passes of like lengths. Where the architecture allows it, a pass is *packed*: its
texts are joined into one row without any padding, and only the attention takes them apart.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clkernels import torch_private
from cltrain.data.convert.tokens import PADDING

POOLINGS = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
PACKED = "clkernels_packed"
"""The name under which transformers knows `packed_attention`."""
PACKABLE = "bert", "distilbert", "electra", "roberta", "xlm-roberta", "camembert"
"""In these, tokens meet only in a plain attention, and their positions can be given."""

# The most tokens of a pass, and the padding that costs as much as another pass. A CPU's pass stays
# in its cache.
_ON_CPU, _ON_GPU = (2048, 48), (1 << 16, 1 << 12)


class Normalize(nn.Module):
    """Scales each row to length 1."""

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features)


class SentenceEncoder(nn.Module):
    """Returns logits. The head's input is the text's vector, as sentence-transformers gives it."""

    def __init__(
        self,
        transformer: Any,
        poolings: Sequence[str],
        skipped: int,
        layers: Sequence[nn.Module],
        head: nn.Linear,
    ) -> None:
        """`skipped` counts the tokens of a prompt that the pooling leaves out."""
        super().__init__()
        self.transformer, self.layers, self.head = transformer, nn.Sequential(*layers), head
        self.poolings, self.skipped = tuple(poolings), skipped
        self.filler = getattr(transformer.config, "pad_token_id", None) or 0
        self.packs = transformer.config._attn_implementation == PACKED
        self.first_position = first_position(transformer.config)

    def extra_repr(self) -> str:
        return f"poolings={self.poolings}, skipped={self.skipped}"

    def forward(self, ids: Tensor) -> Tensor:
        # A text of which the tokenizer leaves nothing counts as one padding token.
        lengths = (ids != PADDING).sum(1).clamp(min=1)
        ids = ids.masked_fill(ids == PADDING, self.filler).long()
        if torch.compiler.is_compiling():  # A traced program cannot depend on the lengths.
            return self.head(self.layers(self._padded(ids, lengths)))
        if torch_private.calls_are_watched():  # The Fisher needs one pass, with a text in each row.
            return self.head(self.layers(self._padded(ids[:, : int(lengths.max())], lengths)))
        lengths, order = lengths.sort(stable=True)
        ids, counts, vectors = ids[order], lengths.tolist(), []
        packs = self.packs and ids.is_cpu
        for rows in _passes(counts, packs, *(_ON_CPU if ids.is_cpu else _ON_GPU)):
            some = ids[rows, : counts[rows][-1]], lengths[rows]
            vectors.append(self._packed(*some, counts[rows]) if packs else self._padded(*some))
        return self.head(self.layers(torch.cat(vectors)[order.argsort()]))

    def _padded(self, ids: Tensor, lengths: Tensor) -> Tensor:
        mask = torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]
        return self._pooled(self.transformer(input_ids=ids, attention_mask=mask.long())[0], lengths)

    def _packed(self, ids: Tensor, lengths: Tensor, counts: list[int]) -> Tensor:
        mask = torch.arange(ids.shape[1]) < lengths[:, None]
        runs = [(len(list(same)), length) for length, same in itertools.groupby(counts)]
        positions = mask.nonzero()[None, :, 1]
        if self.first_position:  # Such a model does not count a padding token within a text.
            counted = ids != self.filler
            positions = (counted.cumsum(1) * counted)[mask][None] + self.filler
        states = self.transformer(input_ids=ids[mask][None], position_ids=positions, runs=runs)[0]
        spread = states.new_zeros(*ids.shape, states.shape[2]).index_put((mask,), states[0])
        return self._pooled(spread, lengths)

    def _pooled(self, states: Tensor, lengths: Tensor) -> Tensor:
        """One vector for each row of [texts, tokens, width]."""
        places, last = torch.arange(states.shape[1], device=states.device), lengths[:, None] - 1
        first = last.clamp(max=self.skipped)
        mask, states = (places >= first) & (places <= last), states.float()
        shares = mask.float()
        count, parts = shares.sum(1, keepdim=True), []
        for pooling in self.poolings:
            if pooling == "max":
                parts.append(states.masked_fill(~mask[..., None], -torch.inf).amax(1))
                continue
            if pooling in ("cls", "lasttoken"):
                weights = (places == (first if pooling == "cls" else last)).float()
            elif pooling == "weightedmean":
                weights = F.normalize(shares * (places + 1), p=1)
            else:
                weights = shares / (count if pooling == "mean" else count.sqrt())
            parts.append((states * weights[..., None]).sum(1))
        return torch.cat(parts, 1)


def first_position(config: Any) -> int:
    """The position of a text's first token. RoBERTa's count from past their padding token's id."""
    is_shifted = config.model_type in ("roberta", "xlm-roberta", "camembert", "mpnet")
    return config.pad_token_id + 1 if is_shifted else 0


def _passes(lengths: list[int], packs: bool, most_tokens: int, slack: int) -> Iterator[slice]:
    """Cuts rising lengths into passes."""
    start = tokens = 0
    for row, length in enumerate(lengths):
        padding = 0 if packs else (row - start) * length - tokens
        if row > start and (tokens + padding + length > most_tokens or padding > slack):
            yield slice(start, row)
            start, tokens = row, 0
        tokens += length
    yield slice(start, len(lengths))


def padding_mask(attention_mask: Tensor | None = None, **_: Any) -> Tensor | None:
    """The mask that transformers hands to `packed_attention`. A packed row needs none."""
    return None if attention_mask is None else attention_mask.bool()[:, None, None]


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    runs: Sequence[tuple[int, int]] = (),
    **_: Any,
) -> tuple[Tensor, None]:
    """An attention function of transformers, for tensors [rows, heads, tokens, width].

    `runs` describes a packed row: so many texts of one length, and then so many of the next.
    """

    def attended(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask=attention_mask, dropout_p=dropout, scale=scaling
        ).transpose(1, 2)

    if not runs:
        return attended(query, key, value).contiguous(), None
    sizes, parts = [count * length for count, length in runs], []
    head_shape = query.shape[1], query.shape[3]
    pieces = (whole[0].transpose(0, 1).split(sizes) for whole in (query, key, value))
    for run, *inputs in zip(runs, *pieces, strict=True):
        texts = (piece.view(*run, *head_shape).transpose(1, 2) for piece in inputs)
        parts.append(attended(*texts).flatten(0, 1))
    return torch.cat(parts)[None], None
