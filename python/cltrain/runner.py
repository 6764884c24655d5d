"""One experiment, from its settings to its results."""

import dataclasses
import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import clkernels as ck
from cltrain import display, models, results, strategies
from cltrain.config import Settings, resolve
from cltrain.data import sources
from cltrain.data.dataset import Arrays, Dataset
from cltrain.data.tasks import Task, split
from cltrain.errors import DivergedError, InputError
from cltrain.evaluation import evaluate
from cltrain.options import METHODS
from cltrain.shift import FeatureShift
from cltrain.strategies.base import Setting
from cltrain.strategies.descent import Descent
from cltrain.strategies.memory import Memory
from cltrain.strategies.refresh import RefreshDescent
from cltrain.strategies.unified import Term
from cltrain.training import train_task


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
) -> dict[str, Any]:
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
        return experiment.train(out, progress)


class Experiment:
    def __init__(
        self, settings: Settings, class_names: list[str], tasks: list[Task], model: nn.Module | None
    ) -> None:
        config = settings.config
        self.tasks = tasks
        self.class_names = class_names
        # A stream for each purpose: with or without refresh, a seed gives the same batches.
        streams = np.random.SeedSequence(config.seed).generate_state(5).tolist()
        order, crops, replay, noise, own = streams
        self.order = torch.Generator().manual_seed(order)
        sizes = tuple(map(len, dict.fromkeys(task.classes for task in tasks)))
        outputs = sizes[0] if METHODS[config.method].grows_head else sum(sizes)
        network, transform = models.prepare(config, model, tasks[0].train.inputs, outputs, crops)
        memory = Memory(
            config.buffer_size, config.replay_size or config.batch_size, transform, replay
        )
        generator = torch.Generator().manual_seed(own)
        setting = Setting(network, transform, memory, generator, sizes)
        strategy = strategies.build(settings, setting)
        if settings.refresh is None:
            self.descent = Descent(strategy, settings, noise)
        else:
            self.descent = RefreshDescent(strategy, settings, settings.refresh, noise)
            settings = dataclasses.replace(settings, refresh=self.descent.options)
        config = dataclasses.replace(
            config,
            device=str(network.example.device),
            image_size=transform.size,
            augment=transform.augments,
            standardize=transform.standardizes,
        )
        self.settings = dataclasses.replace(settings, config=config)
        self.accuracy: dict[str, list[list[float]]] = {"class_il": [], "task_il": []}
        self.measures: dict[str, list[list[Any]]] = {"routing": [], "feature_shift": []}
        self.shift = FeatureShift()
        self.collapse: list[dict[str, float | None]] = []
        self.train_seconds = 0.0

    def train(self, out: Path | None, progress: bool) -> dict[str, Any]:
        def save(status: str, **more: Any) -> dict[str, Any]:
            contents = json.loads(json.dumps(self._results(status, backends) | more))
            if out is not None:
                results.write(contents, out)
            return contents

        with ck.record_backends() as backends, display.progress_bar(shown=progress) as bar:
            for task in self.tasks:
                try:
                    self._learn(task, bar)
                except DivergedError as error:
                    error.results = save("diverged", error=str(error))
                    raise
                contents = save("finished" if task is self.tasks[-1] else "unfinished")
        return contents

    def _learn(self, task: Task, bar: display.Progress) -> None:
        config = self.settings.config
        title = f"task {task.index + 1}/{len(self.tasks)}"
        row = bar.add_task(title, total=None)

        def report(done: int, total: int, loss: float) -> None:
            bar.update(row, completed=done, total=total, description=f"{title}  loss {loss:.3f}")

        strategy = self.descent.strategy
        earlier_etf = strategy.etf() if task.index else None
        start = time.perf_counter()
        train_task(self.descent, task, config, self.order, report)
        self.train_seconds += time.perf_counter() - start
        seen = self.tasks[: task.index + 1]
        figures, collapse = evaluate(strategy, seen, config.eval_batch_size, self.shift)
        self.collapse.append(collapse.measures(strategy.etf(), earlier_etf))
        for key, rows in (self.accuracy | self.measures).items():
            rows.append(figures[key])
        summary = results.summarize(self.accuracy)
        bar.remove_task(row)
        titles = display.accuracy_titles(config.scenario).items()
        bar.console.print(f"{title}: " + ", ".join(f"{t} {summary[key]:.1f}" for key, t in titles))

    def _results(self, status: str, backends: dict[str, str]) -> dict[str, Any]:
        return {
            "format": results.FORMAT,
            "status": status,
            "config": self.settings.as_dict(),
            "classes": [[self.class_names[c] for c in task.classes] for task in self.tasks],
            "scored_on": "validation" if self.settings.config.validation else "test",
            "accuracy": self.accuracy,
            "summary": results.summarize(self.accuracy),
            **self.measures,
            "collapse": self.collapse,
            "train_seconds": self.train_seconds,
            "backends": backends,
            "curvature": self.descent.coverage(),
            "terms": list(map(str, self.settings.terms)),
            "environment": {
                "clkernels": ck.__version__,
                "torch": torch.__version__,
                "threads": torch.get_num_threads(),
            },
        }


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from error
