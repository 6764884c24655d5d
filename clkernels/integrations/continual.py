"""What a model remembers from task to task, and what that adds to each training step."""

import itertools
import logging
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from clkernels import distributed
from clkernels.analysis.preserve_state import own_randomness
from clkernels.analysis.score_matrix import score_metrics
from clkernels.analysis.tracker import ForgettingTracker
from clkernels.curvature.batches import Batches, Forward
from clkernels.curvature.samples import Estimate
from clkernels.integrations import checks, upgrade
from clkernels.integrations.adapters import Adapters, trained_loras
from clkernels.integrations.batch_memory import BatchMemory
from clkernels.integrations.collating import copied_to, pieces_of
from clkernels.integrations.fingerprint import fingerprint, has_length
from clkernels.integrations.fishers import Fishers
from clkernels.integrations.history import Checkpoint, EndOf, History, Start
from clkernels.integrations.inflora import ProjectedLora
from clkernels.integrations.olora import OrthogonalLora
from clkernels.integrations.passing import Passing
from clkernels.integrations.replay import Replay
from clkernels.integrations.scores import Score, Scoreboard
from clkernels.integrations.storable import decoded, encoded
from clkernels.objective.penalty import WeightPenalty
from clkernels.optim.refresh import Refresh

Backward = Callable[[Sequence[Any], bool], None]
"""Adds the gradient of the loss over some micro-batches to `.grad`, as the training loop would.

Its second argument says whether they are replayed ones.
"""
Pass = Callable[[], Batches]
"""Starts a pass over this rank's batches."""

_METHOD_KEYS = {"ewc", "refresh", "memory", "track", "olora", "inflora"}


class Continual:
    """EWC, refresh learning, replay, O-LoRA, InfLoRA and the tracker for one model.

    Make one for the whole run, and give it to the trainer, callback or plug-in of every task. For
    each task they call `take_up` before the optimizer is made, then `begin_task`,
    `complete_gradients` in each step, and `end_task` on the final weights.

    Args:
        model: the network, which returns logits.
        ewc: the weight of the penalty, as for `WeightPenalty`.
        refresh: True, or a mapping of `Refresh`'s options, such as {"lr": 0.01, "interval": 1}.
        replay: how many samples of earlier tasks to keep. Each micro-batch of a step is joined by
            as many stored samples, whose loss is added.
        olora: the weight of O-LoRA's penalty. Each task trains a LoRA adapter of its own.
        inflora: the share of earlier tasks' inputs that each task's own adapter cannot reach.
        track: how many training samples, and as many test samples, of each task the tracker keeps.
        track_every: the tracker's `every`.
        curvature, rank, likelihood, forward: as for `Refresh`.
        fisher_kind, fisher_decay: those of EWC's Fisher.
        max_batches: the most batches that each rank reads of a task that has ended.
        scores: whether all tasks so far are scored whenever one ends, for `report`.
        out: a folder to write those scores to, which `clkernels report` reads. It implies them.
        seed: of the noise, the Fisher's labels, new adapters, and what is stored and replayed.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        ewc: float = 0.0,
        refresh: bool | Mapping[str, Any] = False,
        replay: int = 0,
        olora: float = 0.0,
        inflora: float = 0.0,
        track: int = 0,
        track_every: int = 1,
        curvature: str = "diagonal",
        rank: int | None = None,
        likelihood: str = "categorical",
        forward: Forward | None = None,
        fisher_kind: str | None = None,
        fisher_decay: float = 1.0,
        max_batches: int | None = None,
        scores: bool = False,
        out: str | os.PathLike[str] | None = None,
        seed: int = 0,
    ) -> None:
        checks.check_methods(ewc, refresh, olora, inflora)
        checks.check_sizes(replay, track, max_batches)
        self.model, self.ewc, self.max_batches, self.seed = model, ewc, max_batches, seed
        self.olora, self.out = olora, None if out is None else Path(out).expanduser()
        self.scores = scores or out is not None
        self.estimate = Estimate(fisher_kind, likelihood, forward)
        self.task_steps = 0
        """The steps since the last task ended."""
        self.repeating = False
        """True during the passes that refresh and replay add, which metrics should leave out."""
        reading: dict[str, Any] = {"likelihood": likelihood, "forward": forward}
        self.tracker = ForgettingTracker(model, every=track_every, **reading) if track else None
        shared: dict[str, Any] = reading | {"curvature": curvature, "rank": rank}
        fisher: dict[str, Any] = {"fisher_kind": fisher_kind, "fisher_decay": fisher_decay}
        own = refresh if isinstance(refresh, Mapping) else {}
        refreshing = None if refresh is False else shared | dict(own)
        self._fishers = Fishers(shared | fisher if ewc else None, refreshing, seed)
        self._olora = OrthogonalLora() if olora else None
        self._inflora = ProjectedLora(inflora, forward) if inflora else None
        self._replay, self._track = Replay(replay), track
        self._tracked: list[tuple[list[Any], list[Any]]] = []
        self._history, self._adapters, self._scoreboard = History(), Adapters(), Scoreboard()
        self._trained: list[str] = []
        """The names of the parameters that any ended task has trained."""
        self._passing: Passing | None = None
        self._epoch: int | None = None
        """The number of batches in one, or None for a stream."""
        self._checked, self._pad_token = False, 0
        self._fishers.build(model, None)

    @property
    def penalty(self) -> WeightPenalty | None:
        """EWC's, if the run uses it."""
        return self._fishers.penalty

    @property
    def refresh(self) -> Refresh | None:
        """What refreshes the gradients, if the run uses it."""
        return self._fishers.refresh

    @property
    def _group(self) -> distributed.Group:
        return self._fishers.group

    @property
    def tasks(self) -> int:
        """How many have ended."""
        return len(self._history.ended)

    @property
    def repeats_batches(self) -> bool:
        """Whether a step runs the loop's forward and backward passes more than once."""
        return self.refresh is not None or self._replay.samples > 0

    def report(self) -> dict[str, dict[str, Any]]:
        """For each of the loop's metrics: its `matrix`, its `final` mean and its `forgetting`."""
        if not self.scores:
            raise ValueError("no task was scored: give Continual scores=True, or out=")
        return score_metrics(self._scoreboard.rows)

    def follow(self, model: nn.Module) -> bool:
        """Moves to a new wrapper of the same weights, as after merging. Says whether it is one."""
        if model is not self.model and {*model.parameters()}.isdisjoint(self.model.parameters()):
            return False
        self.model = model
        return True

    def has_outgrown(self, path: str) -> bool:
        """Whether this process went on from that checkpoint, and has ended its tasks since."""
        return self._history.has_outgrown(path)

    def take_up(
        self,
        data: Any = None,
        test: Any = None,
        *,
        task: int | None = None,
        checkpoint: Checkpoint | None = None,
        end_of: EndOf = lambda _: None,
        load_weights: Callable[[Checkpoint], None] = lambda _: None,
        settings: Mapping[str, Any] | None = None,
        group: distributed.Group = None,
    ) -> Start:
        """Finds out which task this is, restores what it needs, and gives it its adapter.

        Args:
            data, test: the task's training set and its evaluation set, or their loaders.
            task: its number, if the user gave one.
            settings: the loop's own, for the report.
        """
        if self.scores and test is None:
            raise ValueError(
                "scores= and out= need each task's evaluation set: give it to the loop"
            )
        mark = distributed.gathered(fingerprint(data), group)[0]  # Each rank may have a shard.
        history = self._history
        start = history.start(mark, task, checkpoint, end_of)
        if start.weights is not None:
            with own_randomness():
                self._adapters.add(self.model, start.weights.state["adapters"]["added"])
                load_weights(start.weights)
        if start.state is not None:
            self._follow_model()
            self.load_state_dict(start.state.state)
        history.note(start, checkpoint, mark)
        if self.scores:
            self._scoreboard.sets[start.task] = test
        if start.action == "skip":
            return start
        if start.action == "begin":
            self._prepare_new_task()
        if self._inflora is not None:
            self._inflora.freeze(self.model)
        if not self._scoreboard.config:
            self._scoreboard.config = self._config(settings or {})
        if self.out is not None:
            self._scoreboard.refuse_another_run(self.out)
        return start

    def _prepare_new_task(self) -> None:
        if self.task_steps:
            logging.getLogger("clkernels").warning(
                f"Task {self.tasks} was broken off and is not resumed, so nothing of it is kept."
            )
        self.task_steps, self._passing = 0, None
        if self._olora is not None or self._inflora is not None:
            if not trained_loras(self.model):
                raise ValueError("olora and inflora need a peft model with a LoRA that trains")
            if self._adapters.holds_a_task(self.model):
                with own_randomness(random.Random(f"{self.seed} {self.tasks}").getrandbits(62)):
                    self._adapters.add(self.model, [f"task_{self.tasks}"])
        fresh = {p for lora in self._adapters.restarted(self.model) for p in (lora.down, lora.up)}
        if self.tasks:
            checks.refuse_idle_ewc(self.model, self.penalty, {*self.model.parameters()} - fresh)
        self._fishers.forget(self.model, fresh)
        self._follow_model()

    def _follow_model(self) -> None:
        if self.tracker is not None:
            self.tracker.model = self.model
        self._fishers.follow(self.model, self._group)

    def _config(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        methods: dict[str, Any] = {"ewc": self.ewc, "replay": self._replay.samples}
        methods |= {"olora": self.olora, "inflora": self._inflora.energy if self._inflora else 0}
        options = {name: value for name, value in methods.items() if value}
        name = "+".join([*options, *(["refresh"] if self.refresh else [])]) or "finetune"
        options |= self._fishers.ewc_options or {}
        refreshing = self._fishers.refresh_options or {}
        options |= {f"refresh_{key}": own for key, own in refreshing.items()}
        options["max_batches"] = self.max_batches
        plain = {k: v for k, v in options.items() if isinstance(v, str | int | float)}
        seed = self.seed or settings.get("seed", 0)
        return {**settings, "method": name, "seed": seed, "method_options": plain}

    def begin_task(
        self, train: Batches, group: distributed.Group = None, read: Pass | None = None
    ) -> None:
        """Checks what can be checked before training. All ranks of the group must call it.

        Args:
            read: yields the batches as the model takes them, if `train` does not.
        """
        distributed.refuse_sharded(self.model)
        self._epoch = len(train) if has_length(train) else None  # type: ignore[arg-type]
        if self._epoch is None and self._inflora is not None:
            raise ValueError("inflora reads a task before it trains, so its batches need a length")
        if self._epoch is None and self._fishers.are_measured and self.max_batches is None:
            raise ValueError(
                "the training batches have no length, and may never end: give Continual "
                "max_batches, the number to keep for the Fisher"
            )
        if group is not self._group:  # it seldom exists yet when this object is made
            self._fishers.follow(self.model, group)
        if self.tracker is not None:  # the model may have moved to its device
            self.tracker.load_state_dict(self.tracker.state_dict(), self._tracked)
        if self._olora is not None:
            self._olora.begin_task(self.model)
        if self._inflora is not None and not self.task_steps:
            with own_randomness(self._random("inputs").getrandbits(62), train):
                self._inflora.begin_task(self.model, self._read(read or train.__iter__), group)
        configs = (getattr(module, "config", None) for module in self.model.modules())
        pads = (getattr(config, "pad_token_id", None) for config in configs)
        self._pad_token = next((pad for pad in pads if isinstance(pad, int) and pad >= 0), 0)
        self._checked = False

    def complete_gradients(
        self,
        optimizer: torch.optim.Optimizer,
        batches: Sequence[Any],
        backward: Backward,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        """Adds replay and the penalties to `.grad`, then refreshes it. Unscale and clip after.

        Args:
            batches: the step's micro-batches, whose backward passes have all run.
            scaler: the one that has scaled their losses.
        """
        if not self._checked:
            self._check_first_step(optimizer, batches[0])
        if self.tracker is not None:
            self.tracker.after_step()  # of the step before this one
            self.tracker.before_step()
        device, draws = next(self.model.parameters()).device, self._random("replay")
        sizes = (sum(pieces_of(batch).sizes) for batch in batches if self._replay)
        replayed = [self._replay.draw(size, draws, self._pad_token) for size in sizes]
        if not self.task_steps:
            self._passing = self._new_passing(batches[0])
        if self._passing is not None:
            self._passing.offer(batches, draws, self._epoch)
        self.task_steps += 1

        def scaled(weight: float) -> float | Tensor:
            if scaler is None:
                return weight
            return scaler.scale(torch.full((), weight, dtype=torch.float32, device=device))

        def add_memory() -> None:
            if replayed:
                backward([copied_to(batch, device) for batch in replayed], True)
            if self.penalty is not None and self.tasks:
                self.penalty.add_to_grads_(scaled(self.ewc))
            if self._olora is not None:
                self._olora.add_to_grads_(scaled(self.olora))

        def whole_step() -> None:
            self.model.zero_grad()
            optimizer.zero_grad()
            backward([copied_to(batch, device) for batch in batches], False)
            add_memory()

        self.repeating = True
        try:
            add_memory()
            if self.refresh is not None:
                params = _trained_by(optimizer, self.model)
                self._fishers.refresh_gradients(optimizer, params, whole_step, scaler)
        finally:
            self.repeating = False

    def _new_passing(self, first: Any) -> Passing:
        sizes = {"replay": self._replay.next_share(), "track": self._track}
        if (
            self._epoch is None and self._fishers.are_measured
        ):  # A stream may not be there for a second pass.
            ranks = distributed.gathered(sum(pieces_of(first).sizes), self._group)
            sizes["fisher"] = (self.max_batches or 0) * sum(ranks)
        return Passing({purpose: size for purpose, size in sizes.items() if size})

    def share(self) -> None:
        """Before a checkpoint within a task: gives every rank the samples that all have kept."""
        if self._passing is not None:
            self._passing.share(self._group)

    def end_task(self, train: Pass, test: Pass, score: Score | None = None) -> None:
        """Measures the Fisher at the weights as they are, keeps the samples, and scores."""
        # A loader draws random numbers, which must not change how training goes on.
        with own_randomness(self._random("order").getrandbits(62)):
            passing = self._passing or self._read_again(train)
            passing.share(self._group)
            kept = {
                purpose: memory.batches(passing.batch_size, self._pad_token)
                for purpose, memory in passing.memories.items()
                if purpose != "replay"
            }
            own = self._own_part(kept["fisher"]) if "fisher" in kept else None
            seed = self._random("labels").getrandbits(62)
            self._fishers.update(lambda: own or self._read(train), seed)
            if self._inflora is not None:
                self._inflora.end_task(self.model, self._read(train), self._group)
            if self.tracker is not None:
                tested = self._sample(test, self._track).batches(
                    passing.batch_size, self._pad_token
                )
                self.tracker.end_task(kept["track"], tested)
                self._tracked.append((kept["track"], tested))
            if self._olora is not None:
                self._olora.end_task(self.model)
            stored = [*self._replay.tasks, passing.memories.get("replay", BatchMemory(0))]
            self._replay = Replay(self._replay.samples, (memory.held for memory in stored))
            self._adapters.end_task(self.model)
            self._trained = self.trained_names()
            self._history.end_task()
            self.task_steps, self._passing = 0, None
            self._scoreboard.add_row(score)
        if self.out is not None and not self._rank:
            self._scoreboard.write(self.out)

    def trained_names(self) -> list[str]:
        """Of the parameters that train now, or did in an ended task."""
        earlier, params = set(self._trained), self.model.named_parameters()
        return [name for name, param in params if param.requires_grad or name in earlier]

    def _read(self, start: Pass) -> Iterator[Any]:
        return itertools.islice(start(), self.max_batches)

    def _read_again(self, train: Pass) -> Passing:
        """For a task whose first steps this object has not seen."""
        sizes = {"replay": self._replay.next_share(), "track": self._track}
        passing, draws = Passing({k: n for k, n in sizes.items() if n}), self._random("stored")
        for batch in self._read(train) if passing.memories else ():
            passing.offer([batch], draws, None)
        return passing

    def _sample(self, start: Pass, samples: int) -> BatchMemory:
        memory, draws = BatchMemory(samples), self._random("tracked")
        for batch in self._read(start):
            memory.offer(batch, draws)
        memory.share(self._group)
        return memory

    def _own_part(self, batches: list[Any]) -> list[Any]:
        ranks = 1 if self._group is None else dist.get_world_size(self._group)
        return batches[self._rank :: ranks] or batches[:1]

    @property
    def _rank(self) -> int:
        return 0 if self._group is None else dist.get_rank(self._group)

    def _random(self, purpose: str) -> random.Random:
        """It depends on the counts alone, so the first rank's checkpoint serves every rank."""
        return random.Random(f"{purpose} {self.seed} {self.tasks} {self.task_steps} {self._rank}")

    def _check_first_step(self, optimizer: torch.optim.Optimizer, given: Any) -> None:
        """What would do nothing, or fail when the task ends, should fail now."""
        self._checked = True
        stepped = set(_trained_by(optimizer, self.model))
        if self.tasks:
            checks.refuse_idle_ewc(self.model, self.penalty, stepped)
            checks.refuse_idle_adapters(self.model, self._olora, stepped)
        if self._fishers.are_measured or self.tracker is not None:
            checks.check_reading(self.model, given, self.estimate)

    def state_dict(self) -> dict[str, Any]:
        """Between tasks the same on every rank. It holds neither the options nor the weights."""
        state: dict[str, Any] = {
            "format": upgrade.STATE_FORMAT,
            "counts": (self.tasks, self.task_steps),
            "data": {"ended": list(self._history.ended), "current": self._history.current},
            "passing": None if self._passing is None else self._passing.state_dict(),
            "adapters": self._adapters.state_dict(),
            "trained": list(self._trained),
            "scores": self._scoreboard.state_dict(),
            **self._fishers.state_dict(),
        }
        if self._replay.samples:
            state["memory"] = encoded([memory.held for memory in self._replay.tasks])
        if self.tracker is not None:
            state["track"] = encoded((self.tracker.state_dict(), self._tracked))
        for name, method in (("olora", self._olora), ("inflora", self._inflora)):
            if method is not None:
                state[name] = method.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Also gives the model the adapters that the stored run added, without their weights."""
        state = upgrade.upgraded(state)
        if differing := _METHOD_KEYS & (state.keys() ^ self.state_dict().keys()):
            names = sorted("replay" if key == "memory" else key for key in differing)
            raise ValueError(
                f"the stored run and this one differ in whether they use {', '.join(names)}: "
                "give Continual the options of the stored run"
            )
        added, self._adapters = self._adapters.added, Adapters(state["adapters"])
        with own_randomness():
            self._adapters.add(self.model, [*state["adapters"]["added"], *added])
        self._fishers.load_state_dict(state)
        if self.tracker is not None:
            tracked, self._tracked = decoded(state["track"])
            self.tracker.load_state_dict(tracked, self._tracked)
        for name, method in (("olora", self._olora), ("inflora", self._inflora)):
            if method is not None:
                method.load_state_dict(state[name])
        self._replay = Replay(self._replay.samples, decoded(state.get("memory", ())))
        self._passing = None
        if state["passing"] is not None:
            self._passing = Passing({})
            self._passing.load_state_dict(state["passing"])
        self._scoreboard.load_state_dict(state["scores"])
        self._trained, self.task_steps = list(state["trained"]), state["counts"][1]
        self._history.load(**state["data"])

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if "_history" in fields:
            vars(self).update(upgrade.with_fishers(fields))
            return
        arguments, state = upgrade.unpickled(fields)
        vars(self).update(vars(Continual(**arguments)))
        self.load_state_dict(state)


def _trained_by(optimizer: torch.optim.Optimizer, model: nn.Module) -> list[Tensor]:
    """In the model's order, so that the noise does not depend on how a loop groups them."""
    places: dict[Tensor, int] = {param: place for place, param in enumerate(model.parameters())}
    params = (param for group in optimizer.param_groups for param in group["params"])
    return sorted(params, key=lambda param: places.get(param, len(places)))
