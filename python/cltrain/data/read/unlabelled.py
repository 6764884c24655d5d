"""Converting the inputs of `predict` to samples like those that the model learned from."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cltrain.data.convert import arrays, images, tokens
from cltrain.data.convert.sample_format import ModelNeeds, SampleFormat
from cltrain.data.read import archives
from cltrain.data.samples import Samples, Streamed
from cltrain.data.workers import Reader
from cltrain.errors import InputError, notify

ARRAY_SUFFIXES = (".npy", ".npz")


def samples(given: Any, like: SampleFormat) -> Samples:
    """Converts texts, image files, PIL images or an array to samples of the format `like`."""
    if like.tokenizer is not None:
        texts = (
            list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        if others := [row for row, text in enumerate(texts) if not isinstance(text, str)]:
            raise InputError(
                f"the model learned from texts, but input {others[0]} is of the type "
                f"{type(texts[others[0]]).__name__}: give a list of strings"
            )
        rows = torch.arange(len(texts))
        return tokens.samples(texts, rows, like.tokenizer, lambda row: f"{texts[row][:40]!r}…")
    given = [given] if isinstance(given, str | os.PathLike | Image.Image) else given
    listed = isinstance(given, list | tuple)
    if listed and not given:
        return Samples(like.example, torch.zeros(0, dtype=torch.int64))
    if listed and all(isinstance(item, str | os.PathLike) for item in given):
        paths, rows = list(map(os.fspath, given)), torch.arange(len(given))
        decoder, _ = images.decoder_for(images.headers(paths), like)
        return Streamed(Reader(images.FileReader(paths, decoder)), like.example, rows)
    if listed and all(isinstance(item, Image.Image) for item in given):
        decoder, _ = images.decoder_for(list(map(images.header_of, given)), like)
        inputs = torch.from_numpy(np.stack([decoder(image.copy()) for image in given]))
        return Samples(inputs, torch.arange(len(inputs)))
    try:
        if listed and any(isinstance(item, str | os.PathLike | Image.Image) for item in given):
            raise ValueError("the inputs are of several kinds")
        array = arrays.as_numpy(given) if isinstance(given, Tensor) else np.asarray(given)
    except ValueError as error:
        raise InputError("give only files, only PIL images, or arrays of one shape") from error
    for batch in (array, array[None]):  # a single sample is taken too
        if batch.ndim > 1 and arrays.has_shape(batch, like):
            if not len(batch):
                return samples([], like)
            source = arrays.source_of("the input", batch)
            (convert,), _ = arrays.convert({"the input": source}, like, ModelNeeds())
            return Samples(convert(rows := torch.arange(len(batch))), rows)
    raise InputError(
        f"the input is {array.dtype} {tuple(array.shape)}, but the model learned from {like}"
    )


def read_array(file: Path) -> np.ndarray:
    """Reads an npy file, or the only array or the test inputs of an npz file."""
    if not file.is_file():
        raise InputError(f"{file} does not exist")
    if file.suffix.lower() == ".npy":
        try:
            return np.load(file, mmap_mode="r")
        except archives.DAMAGED as error:
            raise InputError(f"{file} is damaged, or is no npy file of numbers: {error}") from error
    with archives.opened(file) as archive:
        names = {name.lower(): name for name in archive.files}
        usual = ("x_test", "test_images", "test_x", "x", "images", "features")
        name = next((names[key] for key in usual if key in names), None)
        if name is None and len(names) != 1:
            raise InputError(
                f"{file} must hold one array, or x_test, not {', '.join(names) or 'none'}"
            )
        if name is not None and "train" in " ".join(names):
            notify(f"of the arrays in {file}, only {name} is predicted")
        archives.check_size(file, archive, [name := name or archive.files[0]])
        return archive[name]
