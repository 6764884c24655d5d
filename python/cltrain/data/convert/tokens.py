"""Converting texts to stored samples.

A stored text is a row of its token ids, filled up with `PADDING`. The row's width is the most
tokens that the model reads, so it is the same in every data set of a run.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from cltrain.data.samples import Samples, Streamed
from cltrain.data.workers import Reader
from cltrain.errors import InputError, notify

PADDING = 2**31 - 1
"""No token has this id. A model's own padding token may also end a text, or occur within one."""
_AT_ONCE = 4096
_STRAY = re.compile("[\0\ufeff\u200b]|\x1b\\[[0-9;]*m")
_PUNCTUATION = re.compile(r"""[\s.,;:!?'"’‘“”…。，！？-]""")
# The tokenizer goes through all of a text before it cuts it, so a huge one is cut beforehand.
_MOST_LETTERS_OF_A_TOKEN = 200


class Tokenizer(TypedDict):
    """How a run turns texts into token ids. A checkpoint holds it."""

    rules: str
    """The contents of a tokenizer.json, which also cuts and pads the texts."""
    most_tokens: int
    prompt: str
    """What the model wants before each text."""


def example(tokenizer: Tokenizer) -> Tensor:
    """An empty batch of stored texts."""
    return torch.empty(0, tokenizer["most_tokens"], dtype=torch.int32)


def cleaned(text: str) -> str:
    """The text in one spelling of its accents, spaces and line ends, without stray marks."""
    whole = _STRAY.sub("", text.encode(errors="replace").decode().replace("\xa0", " "))
    lines = whole.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return unicodedata.normalize("NFC", "\n".join(map(str.rstrip, lines))).strip()


def samples(
    texts: Sequence[str], labels: Tensor, tokenizer: Tokenizer, name_of: Callable[[int], str]
) -> Samples:
    """The texts as samples, which get their padding only when they are read."""
    encoder, most = _encoder(tokenizer["rules"]), tokenizer["most_tokens"]
    longest = most * _MOST_LETTERS_OF_A_TOKEN
    pieces, counts, cut = [np.empty(0, np.int32)], list[int](), list[int]()
    for start in range(0, len(texts), _AT_ONCE):
        some = [cleaned(text) for text in texts[start : start + _AT_ONCE]]
        try:
            found = encoder.encode_batch_fast(
                [tokenizer["prompt"] + text[:longest] for text in some]
            )
        except Exception as error:  # The library raises no narrower type.
            raise InputError(f"the model's tokenizer cannot read the texts: {error}") from error
        pieces.append(np.fromiter(itertools.chain(*(one.ids for one in found)), np.int32))
        counts += map(len, found)
        cut += (row for row, one in enumerate(found, start) if one.overflowing)
    if cut:
        notify(
            f"{len(cut)} of the {len(texts)} texts have more than {most} tokens, and only their "
            f"beginning is read. The first is {name_of(cut[0])}"
        )
    ids, lengths = torch.from_numpy(np.concatenate(pieces)), torch.tensor(counts, dtype=torch.int64)
    read = functools.partial(_padded, ids, lengths.cumsum(0) - lengths, lengths, most)
    return Streamed(Reader(read), example(tokenizer), labels)


def wordings(stored: Tensor, tokenizer: Tokenizer) -> list[bytes]:
    """Each stored text without its case, spacing and punctuation, in which copies may differ."""
    rows = [row[row != PADDING].tolist() for row in stored.cpu().numpy()]
    encoder = _encoder(tokenizer["rules"])
    texts = encoder.decode_batch(rows, skip_special_tokens=False)
    return [_PUNCTUATION.sub("", text.casefold()).encode() for text in texts]


def _padded(ids: Tensor, starts: Tensor, lengths: Tensor, width: int, rows: Tensor) -> Tensor:
    stored, places = ids.new_full((len(rows), width), PADDING), torch.arange(width)
    filled = places < lengths[rows, None]
    stored[filled] = ids[(starts[rows, None] + places)[filled]]
    return stored


@functools.lru_cache(maxsize=1)
def _encoder(rules: str) -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise InputError("texts need their package: pip install transformers") from error
    encoder = tokenizers.Tokenizer.from_str(rules)
    encoder.no_padding()
    return encoder
