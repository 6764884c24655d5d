"""Converting the inputs of `predict` to samples like those that the model learned from."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cltrain.data import archives, images
from cltrain.data.dataset import as_inputs
from cltrain.data.samples import Origin, Samples, Streamed
from cltrain.errors import InputError

ARRAY_SUFFIXES = (".npy", ".npz")


def samples(given: Any, like: Tensor) -> Samples:
    """Converts image files, PIL images or an array to samples of the shape and dtype of `like`."""
    given = [given] if isinstance(given, str | os.PathLike | Image.Image) else given
    listed = isinstance(given, list | tuple)
    if listed and not given:
        return Samples(like, torch.zeros(0, dtype=torch.int64))
    if listed and all(isinstance(item, str | os.PathLike) for item in given):
        reader = images.FileReader(list(map(os.fspath, given)), images.check_takes_images(like))
        rows = torch.arange(len(given))
        return Streamed(Origin(reader, 0), rows, like.cpu(), rows)
    if listed and all(isinstance(item, Image.Image) for item in given):
        shape = images.check_takes_images(like)
        inputs = torch.tensor(np.stack([images.conformed(item.copy(), shape) for item in given]))
    else:
        try:
            array = given if isinstance(given, Tensor) else np.asarray(given)
        except ValueError as error:
            raise InputError("give only files, only PIL images, or arrays of one shape") from error
        inputs = _like(array, like)
    return Samples(inputs, torch.arange(len(inputs)))


def _like(array: Any, like: Tensor) -> Tensor:
    """Converts a batch or a single sample, in any layout that training takes."""
    failure = None
    for batch in (array, array[None]):
        for as_images in (False, True):
            try:
                inputs = as_inputs("the input", batch, images=as_images)
            except InputError as error:
                failure = failure or (error if "NaN" in str(error) else None)
                continue
            if like.is_floating_point() and inputs.dim() == 2:
                inputs = inputs.float()
            if (inputs.shape[1:], inputs.dtype) == (like.shape[1:], like.dtype):
                return inputs
    raise failure or InputError(
        f"the input is {array.dtype} {tuple(array.shape)}, but the model learned from {like.dtype} "
        f"samples of {tuple(like.shape[1:])}"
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
    arrays = archives.read_npz(file, ())
    usual = ("x_test", "test_images", "test_x", "x", "images", "features")
    name = next((key for key in usual if key in arrays), None)
    if name is None and len(arrays) != 1:
        raise InputError(
            f"{file} must hold one array, or x_test, not {', '.join(arrays) or 'none'}"
        )
    return arrays[name or next(iter(arrays))]
