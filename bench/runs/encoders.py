"""Our text encoders beside sentence-transformers: their features, and the time to make them.

    python -m bench.runs.encoders features --dataset banking77
    python -m bench.runs.encoders speed --dataset banking77

Both sides go from strings to vectors, in fp32 on the CPU. The time is the process's own.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.rows import Table
from cltrain import FEATURE_BATCH, models
from cltrain.data.convert import tokens
from cltrain.data.read.texts import files
from cltrain.data.read.texts.tables import Columns
from cltrain.options.defaults import TEXT_MODEL
from cltrain.options.run import Config

MODELS = (
    TEXT_MODEL,
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "distilbert/distilbert-base-uncased",
)
BATCH_SIZES = 16, 32, 64, 128, 256
Encode = Callable[[list[str]], Tensor]


def ours(name: str) -> Encode:
    config = Config(model=name)
    tokenizer = models.needs(config, None).tokenizer
    assert tokenizer is not None
    example = tokens.samples(["a", "b"], torch.arange(2), tokenizer, str).inputs
    network, _ = models.prepare(config, None, example, 2, 0)

    @torch.no_grad()
    def encode(texts: list[str]) -> Tensor:
        samples = tokens.samples(texts, torch.arange(len(texts)), tokenizer, str)
        return torch.cat([network(ids).features for ids, _ in samples.batches(FEATURE_BATCH)])

    return encode


def theirs(name: str) -> Any:
    from sentence_transformers import SentenceTransformer

    return functools.partial(SentenceTransformer(name, device="cpu").encode, convert_to_tensor=True)


def seconds(encode: Encode, texts: list[str]) -> float:
    start = time.process_time()
    encode(texts)
    return time.process_time() - start


def features(texts: list[str]) -> None:
    """Some of the texts, and one that is too long for any of the models."""
    table, some = Table("text_features"), [*texts[:: len(texts) // 100], " ".join(texts[:80])]
    for name in MODELS:
        difference = (ours(name)(some) - theirs(name)(some)).abs().max()
        table.add(model=name, texts=len(some), largest_difference=f"{difference:.1e}")


def speed(texts: list[str]) -> None:
    """Their batch size is chosen on a few lengths of the sorted texts, as they would batch them."""
    encode, peer = ours(TEXT_MODEL), theirs(TEXT_MODEL)
    by_length = sorted(texts, key=len)
    some = [text for fifth in (1, 3) for text in by_length[fifth * len(texts) // 5 :][:256]]
    seconds(encode, some), seconds(peer, some)
    times = {size: seconds(functools.partial(peer, batch_size=size), some) for size in BATCH_SIZES}
    best = min(times, key=times.__getitem__)
    before = seconds(encode, texts)
    other = seconds(functools.partial(peer, batch_size=best), texts)
    own = (before + seconds(encode, texts)) / 2
    Table("text_speed").add(
        model=TEXT_MODEL,
        texts=len(texts),
        seconds=f"{own:.1f}",
        peer_batch_size=best,
        peer_seconds=f"{other:.1f}",
        ratio=f"{other / own:.2f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["features", "speed"])
    parser.add_argument("--dataset", required=True, type=Path, help="a table, or a folder of them")
    arguments = parser.parse_args()
    entries, _ = files.read_tables(arguments.dataset, files.tables_at(arguments.dataset), Columns())
    {"features": features, "speed": speed}[arguments.part]([entry.text for entry in entries])


if __name__ == "__main__":
    main()
