"""Telling photos and feature vectors from other data, without reading it all."""

import functools
import itertools
import statistics
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from cltrain.data.convert import images
from cltrain.data.dataset import usual_names
from cltrain.data.read import archives, benchmarks, folders, manifest, sources, torch_datasets
from cltrain.errors import InputError, Notice
from cltrain.options.defaults import Kind
from cltrain.options.run import Config

# The MLP diverges on larger images than these. It learns little from files in colour either.
_LEAST_SIDE, _LEAST_SIDE_IN_COLOUR = 64, 32
_LISTED, _OPENED = 2000, 40


def kind_of(config: Config, given: Any = None) -> Kind | None:
    """The kind of the data that `sources.load` would read. That function names any fault."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Notice)
            return _of_path(config) if given is None else _of_object(given)
    except (InputError, *archives.DAMAGED, LookupError, TypeError, StopIteration):
        return None


def _of_path(config: Config) -> Kind | None:
    name, path = sources.name_of(config.dataset), Path(config.dataset).expanduser()
    if name in benchmarks.BENCHMARKS:
        path = sources.place_of_benchmark(name, Path(config.data_dir).expanduser())
    elif name:
        return None
    if path.is_dir():
        files = (file for file in folders.files_in(path) if images.is_image(Path(file)))
        return _of_files(sorted(itertools.islice(files, _LISTED)))
    if path.suffix.lower() in manifest.SUFFIXES:
        return _of_manifest(path.absolute(), config.label_column, path.stat().st_ctime_ns)
    with archives.opened(path) as archive:
        shape, dtype = archives.shape_and_dtype(archive, usual_names(archive.files)["x_train"])
    return _of_sample(shape[1:], dtype == np.uint8)


@functools.lru_cache(maxsize=16)  # A sweep asks once for each of its runs.
def _of_manifest(file: Path, label_column: str | None, _version: int) -> Kind | None:
    entries = manifest.read(file, label_column=label_column).entries
    return _of_files([entry.path for entry in entries])


def _of_object(given: Any) -> Kind | None:
    if parts := torch_datasets.parts_of(given):
        sample = torch_datasets.first_input(parts[0])
    else:
        sample = given[usual_names(given)["x_train"] if isinstance(given, Mapping) else 0]
        sample = sample[0] if isinstance(sample, torch.Tensor | list) else np.asarray(sample)[0]
    if isinstance(sample, Image.Image):
        return _of_headers([images.header_of(sample)])
    sample = sample if isinstance(sample, torch.Tensor) else np.asarray(sample)
    return _of_sample(tuple(sample.shape), str(sample.dtype).endswith("uint8"))


def _of_files(paths: Sequence[str]) -> Kind | None:
    return _of_headers(images.headers(paths[:: len(paths) // _OPENED + 1]))


def _of_headers(found: Sequence[images.Header]) -> Kind | None:
    side = statistics.median_low(min(header.height, header.width) for header in found)
    least = _LEAST_SIDE_IN_COLOUR if any(header.colour for header in found) else _LEAST_SIDE
    return "photos" if side >= least else None


def _of_sample(shape: Sequence[int], of_bytes: bool) -> Kind | None:
    if len(shape) == 1:
        return None if of_bytes else "vectors"
    *channels, side, _ = sorted(shape)
    is_image = channels == [3] or (of_bytes and channels in ([], [1]))
    return "photos" if is_image and side >= _LEAST_SIDE else None
