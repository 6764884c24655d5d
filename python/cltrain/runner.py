"""One experiment, from its settings to its results."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cltrain import models, results
from cltrain.config import Settings, resolve
from cltrain.data import sources
from cltrain.data.dataset import Arrays, Dataset
from cltrain.data.tasks import split
from cltrain.errors import InputError
from cltrain.experiment import Experiment
from cltrain.strategies.unified import Term


def run(
    *,
    model: nn.Module | str | None = None,
    dataset: Arrays | str | os.PathLike[str] | None = None,
    method_options: Mapping[str, Any] | None = None,
    add_options: Mapping[str, Mapping[str, Any]] | None = None,
    refresh_options: Mapping[str, Any] | None = None,
    natural_options: Mapping[str, Any] | None = None,
    terms: Sequence[Term] = (),
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Runs an experiment as `clkernels run` does, and returns the contents of its `results.json`.

    Args:
        model: a name as for --model, or a module that returns a logit for each class. A module
            is trained in place.
        dataset: a name, an npz path, or arrays or tensors: (x_train, y_train, x_test, y_test), or
            a dict with those keys. uint8 images reach the model as NCHW in [0, 1] (standardized,
            if in colour); other tensors reach it in the shape that they have.
        method_options: as the `--method.*` flags, such as {"alpha": 0.1}.
        add_options: for each plug-in of `add`, as its flags, such as {"pronc": {"align": 1}}.
        refresh_options, natural_options: as the `--refresh.*` and `--natural.*` flags.
        terms: a method of your own, as what it adds to the cross-entropy.
        out: the folder for `results.json`. Without it nothing is written.
        overwrite: whether results already in `out` may be replaced.
        progress: whether to show progress on standard error.
        **options: the other flags, with underscores: `method="er", buffer_size=200`.

    Raises:
        InputError: before any weight changes, unless only training can show it.
        DivergedError: with the results so far.
    """
    own_model = model if isinstance(model, nn.Module) else None
    arrays = None if dataset is None or isinstance(dataset, str | os.PathLike) else dataset
    if model is not None:
        options["model"] = model if own_model is None else f"<{type(model).__name__}>"
    if dataset is not None:
        options["dataset"] = dataset if arrays is None else "<tensors>"
    if not isinstance(terms, Sequence) or not all(isinstance(term, Term) for term in terms):
        raise InputError("terms must be a list of cltrain.Term")
    if terms:
        options.setdefault("method", "unified")
    groups = {"method": method_options, "refresh": refresh_options, "natural": natural_options}
    for group, given in {**groups, **(add_options or {})}.items():
        options |= {f"{group}.{name}": value for name, value in (given or {}).items()}
    return execute(
        resolve(options, terms),
        model=own_model,
        arrays=arrays,
        out=None if out is None else Path(out),
        overwrite=overwrite,
        progress=progress,
    )


def execute(
    settings: Settings,
    *,
    model: nn.Module | None = None,
    arrays: Arrays | None = None,
    out: Path | None,
    overwrite: bool,
    progress: bool,
    on_start: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """`on_start` is called once the input has been found good."""
    config = settings.config
    device = _device(config.device)
    if model is None:
        models.check_name(config.model)
    dataset = sources.load(config) if arrays is None else Dataset.from_arrays(arrays)
    tasks = split(dataset, config, device)
    # The caller's random state is left as it was.
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(config.seed)
        experiment = Experiment(settings, dataset.class_names, tasks, model)
        if out is not None:
            results.claim(out, overwrite=overwrite)
        on_start()
        experiment.checksums = dataset.checksums()
        return experiment.train(out, progress)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from error
