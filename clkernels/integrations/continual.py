"""What a model remembers from task to task, and what that adds to each training step."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from clkernels import distributed
from clkernels.analysis.preserve_state import unnoticed
from clkernels.analysis.tracker import ForgettingTracker
from clkernels.curvature.batches import Batches, Forward, outputs_of, read_batches
from clkernels.curvature.likelihoods import likelihood_of, refuse_wrong_default
from clkernels.curvature.samples import Estimate
from clkernels.integrations.batch_memory import BatchMemory, copied_to
from clkernels.objective.penalty import WeightPenalty
from clkernels.optim.refresh import Refresh

Backward = Callable[[Sequence[Any], bool], None]
"""Adds the gradient of the loss over some micro-batches to `.grad`, as the training loop would.

Its second argument says whether they are replayed ones.
"""

_STATE_FORMAT = 1


class Continual:
    """EWC, refresh learning, replay and the tracker for one model, in any combination.

    Make one for the whole run, and give it to the trainer, callback or plug-in of every task. They
    call `begin_task`, `complete_gradients` and `end_task`.

    Args:
        model: the network, which returns logits.
        ewc: the weight of the penalty, as for `WeightPenalty`.
        refresh: True, or a mapping of `Refresh`'s options, such as {"lr": 0.01, "interval": 1}.
        replay: how many samples of earlier tasks to keep. Each micro-batch of a step is joined by
            one stored batch, whose loss is added.
        track: how many training samples, and as many test samples, of each task the tracker keeps.
        track_every: the tracker's `every`.
        curvature, rank, likelihood, forward: as for `Refresh`.
        fisher_kind, fisher_decay: those of EWC's Fisher.
        max_batches: the most batches that each rank reads of a task that has ended.
        seed: of the noise, of the Fisher's labels, and of what is stored and replayed.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        ewc: float = 0.0,
        refresh: bool | Mapping[str, Any] = False,
        replay: int = 0,
        track: int = 0,
        track_every: int = 1,
        curvature: str = "diagonal",
        rank: int | None = None,
        likelihood: str = "categorical",
        forward: Forward | None = None,
        fisher_kind: str | None = None,
        fisher_decay: float = 1.0,
        max_batches: int | None = None,
        seed: int = 0,
    ) -> None:
        if not 0 <= ewc < math.inf:
            raise ValueError(f"ewc must be finite and at least 0, not {ewc}")
        for name, samples in (("replay", replay), ("track", track)):
            if type(samples) is not int or samples < 0:
                raise ValueError(f"{name} must be a number of samples, not {samples!r}")
        if max_batches is not None and (type(max_batches) is not int or max_batches < 1):
            raise ValueError(f"max_batches must be at least 1, or None, not {max_batches!r}")
        if not isinstance(refresh, bool | Mapping):
            raise TypeError(f"refresh must be True, False or a mapping of options, not {refresh!r}")
        self.model, self.ewc, self.max_batches, self.seed = model, ewc, max_batches, seed
        self.estimate = Estimate(fisher_kind, likelihood, forward)
        self.tasks = 0
        """How many have ended."""
        self.task_steps = 0
        """The steps since the last task ended."""
        self.repeating = False
        """True during the passes that refresh and replay add, which metrics should leave out."""
        reading: dict[str, Any] = {"likelihood": likelihood, "forward": forward}
        self.tracker = ForgettingTracker(model, every=track_every, **reading) if track else None
        self.penalty: WeightPenalty | None = None
        self.refresh: Refresh | None = None
        shared: dict[str, Any] = reading | {"curvature": curvature, "rank": rank}
        fisher: dict[str, Any] = {"fisher_kind": fisher_kind, "fisher_decay": fisher_decay}
        self._ewc_options: dict[str, Any] = shared | fisher
        self._refresh_options: dict[str, Any] | None = None
        if refresh is not False:
            self._refresh_options = shared | ({} if refresh is True else dict(refresh))
        self._memory, self._track = BatchMemory(replay), track
        self._tracked: list[tuple[list[Any], list[Any]]] = []
        self._generator, self._checked = torch.Generator(), False
        self._build(None)

    def _build(self, group: distributed.Group) -> None:
        self._group = group
        if self.ewc:
            self.penalty = WeightPenalty(self.model, group=group, **self._ewc_options)
        if self._refresh_options is not None:
            # The loop's own optimizer takes the descent. This one only lists the parameters.
            idle = torch.optim.SGD(self.model.parameters(), lr=0)
            generator = self._generator.manual_seed(self.seed)
            self.refresh = Refresh(
                idle, self.model, generator=generator, group=group, **self._refresh_options
            )

    @property
    def repeats_batches(self) -> bool:
        """Whether a step runs the loop's forward and backward passes more than once."""
        return self.refresh is not None or self._memory.samples > 0

    def begin_task(self, train: Batches, group: distributed.Group = None) -> None:
        """Checks what can be checked before training. All ranks of the group must call it."""
        distributed.refuse_sharded(self.model)
        if self.max_batches is None and not _has_length(train):
            raise ValueError(
                "the training batches have no length, and may never end: give Continual "
                "max_batches, the number to read when the task is over"
            )
        if group is not self._group:  # it seldom exists yet when this object is made
            state = self.state_dict()
            self._build(group)
            self.load_state_dict(state)
        self._checked = False

    def complete_gradients(
        self,
        optimizer: torch.optim.Optimizer,
        batches: Sequence[Any],
        backward: Backward,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        """Adds replay and EWC to `.grad`, then refreshes it. Unscaling and clipping come after.

        Args:
            batches: the step's micro-batches, whose backward passes have all run.
            scaler: the one that has scaled their losses.
        """
        if not self._checked:
            self._check_reading(batches[0])
        if self.tracker is not None:
            self.tracker.after_step()  # of the step before this one
            self.tracker.before_step()
        device, stored = next(self.model.parameters()).device, self._memory.batches
        replayed = self._random("replay").choices(stored, k=len(batches)) if stored else []
        self.task_steps += 1

        def add_memory() -> None:
            if replayed:
                backward([copied_to(batch, device) for batch in replayed], True)
            if self.penalty is not None and self.tasks:
                weight = torch.full((), self.ewc, dtype=torch.float32, device=device)
                self.penalty.add_to_grads_(self.ewc if scaler is None else scaler.scale(weight))

        def whole_step() -> None:
            self.model.zero_grad()
            optimizer.zero_grad()
            backward([copied_to(batch, device) for batch in batches], False)
            add_memory()

        self.repeating = True
        try:
            add_memory()
            if self.refresh is not None:
                self.refresh.param_groups[0]["params"] = _trained_by(optimizer, self.model)
                self.refresh.refresh_gradients(whole_step, scaler=scaler)
        finally:
            self.repeating = False

    def end_task(self, train: Callable[[], Batches], test: Callable[[], Batches]) -> None:
        """Measures the Fisher, and stores batches. Each function starts a pass over this rank's."""

        def read(start: Callable[[], Batches]) -> Iterator[Any]:
            return itertools.islice(start(), self.max_batches)

        self._generator.manual_seed(self._random("labels").getrandbits(62))
        # A loader draws from the global generator, which must not change how training goes on.
        with torch.random.fork_rng([]):
            if self.penalty is not None:
                self.penalty.update(read(train), generator=self._generator)
            if self.refresh is not None:
                self.refresh.update_curvature(read(train))
            if self._memory.samples:
                self._memory.add(read(train), self._random("stored"), self._group)
            if self.tracker is not None:
                kept = BatchMemory(self._track), BatchMemory(self._track)
                for memory, start in zip(kept, (train, test), strict=True):
                    memory.add(read(start), self._random("tracked"), self._group)
                self.tracker.end_task(kept[0].batches, kept[1].batches)
                self._tracked.append((kept[0].batches, kept[1].batches))
        self.tasks, self.task_steps = self.tasks + 1, 0

    def _random(self, purpose: str) -> random.Random:
        """It depends on the counts alone, so the first rank's checkpoint serves every rank."""
        rank = 0 if self._group is None else dist.get_rank(self._group)
        return random.Random(f"{purpose} {self.seed} {self.tasks} {self.task_steps} {rank}")

    def _check_reading(self, given: Any) -> None:
        """A batch or a likelihood that does not suit should fail now, not when the task ends."""
        self._checked = True
        if self.penalty is None and self.refresh is None and self.tracker is None:
            return
        device, forward = next(self.model.parameters()).device, self.estimate.forward
        for batch in read_batches([given], device, forward):
            with unnoticed(self.model), torch.no_grad():
                outputs = outputs_of(self.model, batch, forward)
            refuse_wrong_default(self.estimate.likelihood, batch, outputs)
            likelihood_of(self.estimate.likelihood, outputs.logits, outputs.labels)

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank. The options are not stored."""
        state: dict[str, Any] = {"format": _STATE_FORMAT, "counts": (self.tasks, self.task_steps)}
        if self.penalty is not None:
            state["ewc"] = self.penalty.state_dict()
        if self.refresh is not None:
            state["refresh"] = self.refresh.state_dict()["refresh"]
        if self._memory.samples:
            state["replay"] = list(self._memory.held)
        if self.tracker is not None:
            state["track"] = self.tracker.state_dict(), list(self._tracked)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["format"] > _STATE_FORMAT:
            raise ValueError(
                f"this state has format {state['format']}: upgrade clkernels to load it"
            )
        if differing := sorted(state.keys() ^ self.state_dict().keys()):
            raise ValueError(
                f"the stored run and this one differ in whether they use {', '.join(differing)}: "
                "give Continual the options of the stored run"
            )
        if self.penalty is not None:
            self.penalty.load_state_dict(state["ewc"])
        if self.refresh is not None:
            self.refresh.load_state_dict(self.refresh.state_dict() | {"refresh": state["refresh"]})
        if self.tracker is not None:
            self.tracker.load_state_dict(*state["track"])
            self._tracked = list(state["track"][1])
        self._memory.held = list(state.get("replay", ()))
        self.tasks, self.task_steps = state["counts"]


def _trained_by(optimizer: torch.optim.Optimizer, model: nn.Module) -> list[Tensor]:
    """In the model's order, so that the noise does not depend on how a loop groups them."""
    places: dict[Tensor, int] = {param: place for place, param in enumerate(model.parameters())}
    params = (param for group in optimizer.param_groups for param in group["params"])
    return sorted(params, key=lambda param: places.get(param, len(places)))


def _has_length(batches: Any) -> bool:
    try:
        len(batches)
    except TypeError:  # also from a DataLoader whose data set has none
        return False
    return True
