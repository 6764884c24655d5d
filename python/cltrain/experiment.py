"""One experiment's parts, its loop over tasks, and its results."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import clkernels as ck
from cltrain import display, models, results, strategies
from cltrain.analysis import Analysis
from cltrain.config import Settings
from cltrain.data.tasks import Task
from cltrain.errors import DivergedError
from cltrain.evaluation import evaluate, evaluate_ahead
from cltrain.options import METHODS, PLUGINS
from cltrain.shift import FeatureShift
from cltrain.strategies.base import Setting
from cltrain.strategies.descent import Descent
from cltrain.strategies.memory import Memory
from cltrain.strategies.refresh import RefreshDescent
from cltrain.training import train_task


class Experiment:
    def __init__(
        self, settings: Settings, class_names: list[str], tasks: list[Task], model: nn.Module | None
    ) -> None:
        config = settings.config
        self.tasks = tasks
        self.class_names = class_names
        # A stream for each purpose: with or without refresh, a seed gives the same batches.
        streams = np.random.SeedSequence(config.seed).generate_state(6).tolist()
        order, crops, replay, noise, own, measured = streams
        self.order = torch.Generator().manual_seed(order)
        sizes = tuple(map(len, dict.fromkeys(task.classes for task in tasks)))
        outputs = sizes[0] if METHODS[config.method].grows_head else sum(sizes)
        network, transform = models.prepare(config, model, tasks[0].train.inputs, outputs, crops)
        memory = Memory(
            config.buffer_size, config.replay_size or config.batch_size, transform, replay
        )
        generator = torch.Generator().manual_seed(own)
        own_heads = config.heads == "per-task"
        setting = Setting(network, transform, memory, generator, sizes, len(tasks), own_heads)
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
        self.checksums: dict[str, str] = {}
        self.analysis = None
        if config.analyze:
            self.analysis = Analysis(self.descent, config.analyze_every, measured)
        # Only a method that can learn a class again has a classifier for one that it has not seen.
        looks_ahead = METHODS[config.method].domains and all(PLUGINS[n].domains for n in config.add)
        self.ahead: dict[str, list[dict[str, float]]] = {}
        if looks_ahead:
            untrained = [evaluate_ahead(strategy, task, config.eval_batch_size) for task in tasks]
            self.ahead = {"accuracy_untrained": untrained, "accuracy_before": untrained[:1]}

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
                if task is not self.tasks[-1]:
                    save("unfinished")
            return save("finished", **{"analysis": self.analysis.report()} if self.analysis else {})

    def _learn(self, task: Task, bar: display.Progress) -> None:
        config = self.settings.config
        title = f"task {task.index + 1}/{len(self.tasks)}"
        row = bar.add_task(title, total=None)

        def report(done: int, total: int, loss: float) -> None:
            bar.update(row, completed=done, total=total, description=f"{title}  loss {loss:.3f}")

        strategy = self.descent.strategy
        earlier_etf = strategy.etf() if task.index else None
        if self.ahead and task.index:
            self.ahead["accuracy_before"].append(
                evaluate_ahead(strategy, task, config.eval_batch_size)
            )
        start = time.perf_counter()
        train_task(self.descent, task, config, self.order, report)
        self.train_seconds += time.perf_counter() - start
        if self.analysis is not None:
            self.analysis.end_task(task)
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
        done = len(self.accuracy["class_il"])
        accuracies = {"accuracy": self.accuracy} | {
            key: {kind: [own[kind] for own in rows[:done]] for kind in self.accuracy}
            for key, rows in self.ahead.items()
        }
        return {
            "format": results.FORMAT,
            "status": status,
            "config": self.settings.as_dict(),
            "classes": [[self.class_names[c] for c in task.classes] for task in self.tasks],
            "checksums": self.checksums,
            "scored_on": "validation" if self.settings.config.validation else "test",
            **accuracies,
            "summary": results.summarize(self.accuracy),
            "metrics": results.metrics(accuracies),
            **self.measures,
            "collapse": self.collapse,
            "train_seconds": self.train_seconds,
            "steps": self.descent.steps,
            "backends": backends,
            "curvature": self.descent.coverage(),
            "terms": list(map(str, self.settings.terms)),
            "environment": {
                "clkernels": ck.__version__,
                "torch": torch.__version__,
                "threads": torch.get_num_threads(),
            },
        }
