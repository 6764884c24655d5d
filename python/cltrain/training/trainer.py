"""The loop over a run's tasks, with its progress, results and checkpoints."""

import contextlib
import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import clkernels as ck
from cltrain.data import generators
from cltrain.data.memory_limits import needing_memory
from cltrain.data.tasks import Task
from cltrain.distributed import Ranks
from cltrain.errors import DivergedError, NearChance
from cltrain.evaluation import calibration
from cltrain.evaluation.accuracy import Anytime, Scorer, advice_if_near_chance, evaluate_ahead
from cltrain.evaluation.analysis import Analysis
from cltrain.options.defaults import is_pretrained
from cltrain.options.settings import Settings
from cltrain.progress import display, loggers
from cltrain.store import checkpoint, results
from cltrain.strategy.base import CLASSIFYING_HOOKS, overridden_outside
from cltrain.training import task_loop
from cltrain.training.frozen import FrozenScoring
from cltrain.training.gpu import kernel_check
from cltrain.training.learner import Learner, Plan, Seeds
from cltrain.training.process import Deferred
from cltrain.training.record import Record
from cltrain.training.watch import Watch

# At most so much of the first task is read for the statistics that standardize the inputs.
_MOST_SAMPLES, _MOST_ELEMENTS = 2000, 1 << 26


def plan_of(tasks: list[Task], earlier: Plan | None = None) -> Plan:
    """The plan for these tasks, after those of an earlier plan."""
    sizes, count = earlier or Plan((), 0)
    added = (len(task.new_classes) for task in tasks if task.new_classes)
    return Plan((*sizes, *added), count + len(tasks))


class Experiment:
    """Trains a `Learner` task by task, and scores it after each. The runner makes one for a run."""

    def __init__(self, learner: Learner, tasks: list[Task], record: Record) -> None:
        self.learner, self.record = learner, record
        self.tasks = tasks if learner.encoder is None else learner.encoder.encoded_tasks(tasks)
        self.settings, self.stepper = learner.settings, learner.stepper
        self.strategy, self.ranks = learner.strategy, learner.strategy.ranks
        config, seeds = self.settings.config, Seeds.of(self.settings.config.seed)
        self.order = torch.Generator().manual_seed(seeds.order)
        self.steps_in_task: int | None = None
        """The steps taken of a task that was paused, and None between tasks."""
        self.origin: dict[str, Any] = {"stages": [{"checksums": {}}]}
        """What a checkpoint holds of the options and the data."""
        self.scorer = Scorer(self.strategy, config.eval_batch_size)
        self.frozen = FrozenScoring(self.strategy)
        self.anytime, self.analysis = None, None
        if config.eval_every:
            self.anytime = Anytime(
                self.strategy, self.tasks, record.anytime, config.eval_batch_size
            )
        if config.analyze:
            self.analysis = Analysis(self.strategy, config.analyze_every, seeds.analysis)
            self.stepper.tracker = self.analysis.tracker

    @classmethod
    def start(
        cls,
        settings: Settings,
        tasks: list[Task],
        model: nn.Module | None,
        ranks: Ranks | None = None,
    ) -> "Experiment":
        """Builds a new run, and scores the untrained model for forward transfer."""
        config, first, ranks = settings.config, tasks[0].train, ranks or Ranks()
        most = max(2, min(_MOST_SAMPLES, _MOST_ELEMENTS // first.example.shape[1:].numel()))
        some = first[:: len(first) // most + 1].inputs
        learner = Learner(settings, some, plan_of(tasks), model, ranks)
        learner.stepper.broadcast_state()
        experiment = cls(learner, tasks, Record([]))
        experiment.record.add_tasks(tasks)
        # A classifier other than the logits knows no class ahead of its task.
        parts = learner.stepper.objective.components
        hooks = "forward", *CLASSIFYING_HOOKS
        by_logits = not any(
            hasattr(p, h) and overridden_outside(p, h) for p in parts for h in hooks
        )
        if by_logits and all(p.relearns_classes and not p.has_class_state for p in parts):
            untrained = experiment._accuracies_ahead(experiment.tasks)
            experiment.record.ahead = {
                "accuracy_untrained": untrained,
                "accuracy_before": untrained[:1],
            }
        if ranks.rank:  # Otherwise dropout would drop the same units on every rank.
            torch.manual_seed(config.seed + ranks.rank)
        return experiment

    @property
    def learned(self) -> list[Task]:
        """The tasks that have been trained and scored."""
        return self.tasks[: len(self.record.accuracy["class_il"])]

    @property
    def logged_steps(self) -> int:
        """Where the run stands on the axis of its logs."""
        return self.stepper.steps + self.record.idle_tasks

    def position(self, order: Tensor) -> dict[str, Any]:
        """Where the run stands, for a checkpoint. `order` is the state of the shuffle."""
        states = map(
            generators.generator_state, generators.default_generators(self.strategy.device)
        )
        return {
            "steps_in_task": self.steps_in_task,
            "order": order,
            "generators": self.ranks.gathered(list(states)),
            "tracker": None if self.analysis is None else self.analysis.tracker.state_dict(),
        }

    def go_to(self, position: dict[str, Any]) -> None:
        """Takes the run to a stored position."""
        self.steps_in_task = position["steps_in_task"]
        self.order.set_state(position["order"])
        if self.ranks.rank < len(by_rank := position["generators"]):
            defaults = generators.default_generators(self.strategy.device)
            for pair in zip(defaults, by_rank[self.ranks.rank], strict=False):
                generators.restore_generator(*pair)
        if self.analysis is not None and self.learned:
            self.analysis.load_state_dict(position["tracker"], self.learned)

    def train(
        self, out: Path | None, progress: bool, watching: Callable[..., Watch] = Watch
    ) -> dict[str, Any]:
        """Learns the tasks that are left, and returns the results."""
        logs_to = out if self.ranks.writes else None
        with (
            Deferred(enabled=out is not None) as signals,
            ck.record_backends() as backends,
            display.progress_bar(shown=progress and self.ranks.writes) as bar,
            loggers.opened(logs_to, self.settings, self.logged_steps) as logs,
        ):
            watch = watching(self, out, signals, backends, bar, logs)
            for task in self.tasks[len(self.learned) :]:
                try:
                    with kernel_check.at_own_shapes(self.record.note_failures):
                        self._learn(task, watch)
                except DivergedError as error:
                    error.results = watch.publish(watch.outcome("diverged") | {"error": str(error)})
                    raise
                if task is not self.tasks[-1]:
                    watch.save(self.order.get_state(), publishes=True)
            outcome = watch.outcome("finished")
            outcome["state_bytes"] = checkpoint.size_of(self.learner.state_dict())
            if self.analysis is not None:
                outcome["analysis"] = self.analysis.report()
            outcome = watch.finish(outcome)
        classes, pretrained = self.strategy.past_classes, is_pretrained(outcome["config"])
        if self.ranks.writes and (
            advice := advice_if_near_chance(outcome, classes, pretrained=pretrained)
        ):
            warnings.warn(advice, NearChance, stacklevel=2)
        return outcome

    def _learn(self, task: Task, watch: Watch) -> None:
        config, record = self.settings.config, self.record
        if record.ahead and len(record.ahead["accuracy_before"]) == task.index:
            record.ahead["accuracy_before"] += self._accuracies_ahead([task])
        steps_before = self.stepper.steps - (self.steps_in_task or 0)
        with watch.training(task):
            task_loop.train_task(self.stepper, task, config, self.order, watch, self.steps_in_task)
        self.steps_in_task = None
        record.idle_tasks += self.stepper.steps == steps_before
        if self.analysis is not None:
            self.analysis.end_task(task)
        with self._scoring():
            calibrates = watch.out is not None and task is self.tasks[-1]
            scored = calibration.Scored(self.strategy, self.tasks) if calibrates else None
            record.score(self.scorer, [*self.learned, task], scored.add if scored else None)
            if scored is not None:
                earlier, batch_size = self.origin.get("calibration"), self.scorer.batch_size
                self.origin["calibration"] = calibration.fit(
                    scored, self.tasks, batch_size, earlier
                )
        watch.scored()

    def _accuracies_ahead(self, tasks: list[Task]) -> list[dict[str, float]]:
        with self._scoring():
            return [evaluate_ahead(self.strategy, task, self.scorer.batch_size) for task in tasks]

    @contextlib.contextmanager
    def _scoring(self) -> Iterator[None]:
        with (
            needing_memory("scoring", "Lower --eval-batch-size"),
            self.frozen.using_known_features(),
        ):
            yield

    def results(self, status: str) -> dict[str, Any]:
        """The contents of `results.json`."""
        record, first = self.record, self.tasks[0].index
        contents: dict[str, Any] = {
            "format": results.FORMAT,
            "status": status,
            "config": self.settings.as_dict(),
            "classes": [task.names for task in self.tasks],
            "class_names": record.class_names,
            "checksums": self.origin["stages"][-1]["checksums"],
            "scored_on": "validation" if self.settings.config.validation else "test",
            **record.figures([len(task.test) for task in self.learned]),
            "train_samples": [len(task.stored) for task in self.tasks],
            "steps": self.stepper.steps,
            "curvature": self.stepper.coverage(),
            "terms": list(map(str, self.settings.terms)),
            "environment": {
                "clkernels": ck.__version__,
                "torch": torch.__version__,
                "threads": torch.get_num_threads(),
                "ranks": self.ranks.count,
                "eager": record.eager,
            },
        }
        if revision := (self.settings.described or {}).get("revision"):
            contents["environment"]["model_revision"] = revision
        if self.settings.config.shots and not first:
            contents["summary"] |= results.base_and_new(record.accuracy, contents["test_samples"])
        if record.continues is not None:
            contents |= {"continues": record.continues, "unscored_classes": record.classes[:first]}
        return json.loads(json.dumps(contents))
