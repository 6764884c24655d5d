"""Lists of labelled image files, with their train and test parts, as data sets."""

import functools
import hashlib
import itertools
import os
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from cltrain.data.convert import images
from cltrain.data.convert.sample_format import ModelNeeds, SampleFormat
from cltrain.data.dataset import Dataset, as_label
from cltrain.data.read.sample_list import Contents, Entry, SampleList
from cltrain.data.samples import Streamed, fingerprint
from cltrain.data.workers import Reader


class ImageList(SampleList):
    """The image files that a folder or a manifest lists, before any is decoded."""

    noun = "images"

    def dataset(self, workers: int | None, like: SampleFormat | None, needs: ModelNeeds) -> Dataset:
        """The data set of these files, whose images get the format `like` if it is given."""

        def contents_of(entries: list[Entry], labels: Tensor) -> Contents:
            paths = [entry.path for entry in entries]
            # A stored run of revision 1 scales each image on its own, so it needs no survey.
            headers = images.headers(paths) if like is None or like.revision > 1 else []
            decoder, format = images.decoder_for(headers, like, needs)
            reader = Reader(images.FileReader(paths, decoder), workers)
            ids = torch.tensor(list(map(_fingerprint, paths)))

            def checksums(part: str, rows: Tensor) -> dict[str, str]:
                return {
                    part: _checksum(itertools.compress(entries, rows.tolist())),
                    f"{part}_contents": f"{zlib.crc32(ids[rows].numpy().data):08x}",
                }

            samples = Streamed(reader, format.example, labels)
            in_colour = functools.partial(_first_in_colour, paths, headers, decoder)
            return Contents(samples, format, ids, checksums, in_colour)

        return self.assembled(contents_of)


def _first_in_colour(
    paths: list[str], headers: list[images.Header], decoder: images.Decoder
) -> str | None:
    """The first file whose colours the decoder would turn grey."""
    suspects = (path for path, header in zip(paths, headers, strict=False) if header.colour)
    return next(filter(images.file_has_colour, suspects), None) if decoder.shape[0] == 1 else None


def _fingerprint(path: str) -> int:
    """It hashes the file's bytes, which takes far less time than decoding them."""
    with open(path, "rb") as file:
        return fingerprint(hashlib.file_digest(file, "sha256").digest())


def _checksum(entries: Iterable[Entry]) -> str:
    """A checksum of labels, file names and sizes."""
    value = 0
    for path, label, *_ in entries:
        line = f"{label}/{as_label(os.path.basename(path))}/{os.stat(path).st_size}\n"
        value = zlib.crc32(line.encode(), value)
    return f"{value:08x}"
