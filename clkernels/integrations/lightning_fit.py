"""One call of Lightning's `fit` as one task: from its checkpoint to the one that it ends with.

A callback hears of a checkpoint only after its weights were loaded, and cannot skip a fit. So a few
methods of the trainer's parts are wrapped while the fit lasts.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden

from clkernels.analysis.preserve_state import (
    leaving_its_generators,
    own_randomness,
    set_random_state,
)
from clkernels.integrations.adapters import peft_part
from clkernels.integrations.continual import Continual
from clkernels.integrations.history import Checkpoint, Start
from clkernels.integrations.lightning_position import Position
from clkernels.integrations.per_rank import of_all_ranks, of_this_rank

_LIMITS = ("max_epochs", "max_steps")
_END = "end.ckpt"
_PROGRESS = ("loops", "callbacks")


@contextlib.contextmanager
def replaced(owner: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within the block the method calls the wrapper, with the original as its first argument."""
    own = {method: vars(owner)[method]} if method in vars(owner) else {}
    vars(owner)[method] = functools.partial(wrapper, getattr(owner, method))
    try:
        yield
    finally:
        del vars(owner)[method]
        vars(owner).update(own)


class Fit:
    """The life of one task.

    Args:
        key: that of the callback's state in a checkpoint.
    """

    position: Position

    def __init__(
        self, trainer: Any, continual: Continual, test: Any, task: int | None, key: str
    ) -> None:
        self.trainer, self.module, self.continual = trainer, trainer.lightning_module, continual
        self.test, self.task, self.key = test, task, key
        self.group = torch.distributed.group.WORLD if trainer.world_size > 1 else None
        self.start: Start | None = None
        self.limits = {name: getattr(trainer, name) for name in _LIMITS}
        self.spent = dict.fromkeys(_LIMITS, 0)
        """The part of each limit that earlier tasks have used."""
        self._loader: Any = None
        self._has_begun = False
        self._shared: dict[str, Any] = {}

    def attach(self, undo: contextlib.ExitStack) -> None:
        loop, strategy = self.trainer.fit_loop, self.trainer.strategy
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (strategy, "load_checkpoint", self._load_checkpoint),
            (strategy, "setup", self._before_optimizers),
            (loop, "run", self._run),
            (loop, "setup_data", self._setup_data),
            (loop.epoch_loop, "on_run_start", lambda *given: self.position.start_epoch(*given)),
            (loop.epoch_loop.val_loop, "run", _with_own_randomness),
            (loop.epoch_loop.val_loop, "reset", _with_own_randomness),
        ]
        for wrapper in wrappers:
            undo.enter_context(replaced(*wrapper))
        undo.callback(self._set_limits, dict.fromkeys(_LIMITS, 0))
        self.position = Position(self.trainer)

    def state(self) -> dict[str, Any]:
        """For a checkpoint. All ranks must call it."""
        self.continual.share()
        position = of_all_ranks(self.position.state(), self.group)
        self._shared = {"limits": self.limits, "spent": self.spent, "position": position}
        self._shared["stops"] = self.trainer.should_stop
        return self._shared

    def last_state(self) -> dict[str, Any]:
        """For checkpoints after the fit, which an error may have ended on this rank alone."""
        if self.group is None:
            return self.state()
        return {"limits": self.limits, "spent": self.spent}

    def _take_up(self, given: Checkpoint | None, read: Callable[[str], Any] | None) -> Start:
        def end_of(task: int) -> Checkpoint | None:
            assert given is not None
            assert read is not None
            folder = os.path.dirname(given.path)
            if PurePath(given.path).name == _END:
                folder = os.path.dirname(folder)
            path = _end_path(folder, task)
            return self._checkpoint(path, read(path)) if get_filesystem(path).exists(path) else None

        self._follow_model()
        with own_randomness():
            self._loader = self.trainer.fit_loop._data_source.dataloader()
        settings = {name: limit for name, limit in self.limits.items() if limit not in (None, -1)}
        params = {*self.module.parameters()}
        self.start = self.continual.take_up(
            self._loader,
            self.test,
            task=self.task,
            checkpoint=given,
            end_of=end_of,
            load_weights=self._load_weights,
            settings=settings | {"seed": int(os.environ.get("PL_GLOBAL_SEED", 0))},
            group=self.group,
        )
        if self.continual.scores and self._scoring_call() is None:
            raise ValueError("the scores are what test_step or validation_step logs: define one")
        if params != {*self.module.parameters()}:  # Their copies lack the new adapter.
            for callback in self.trainer.callbacks:
                if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
                    callback.setup(self.trainer, self.module, "fit")
        return self.start

    def _follow_model(self) -> None:
        if not any(part is self.continual.model for part in self.module.modules()):
            wrapper = peft_part(self.module)
            if wrapper is None or not self.continual.follow(wrapper):
                raise ValueError("Continual's model must be the LightningModule, or a part of it")

    def _checkpoint(self, path: str, contents: dict[str, Any]) -> Checkpoint:
        return Checkpoint(path, contents["callbacks"][self.key], contents)

    def _load_weights(self, checkpoint: Checkpoint) -> None:
        """A new task's model may have an adapter or a head that the checkpoint lacks."""
        contents = checkpoint.contents
        self.module.on_load_checkpoint(contents)
        weights = contents["state_dict"]
        result = self.module.load_state_dict(weights, strict=False)
        if result.unexpected_keys and self.module.strict_loading:
            raise ValueError(
                f"{checkpoint.path} holds {result.unexpected_keys[0]}, which the module lacks: "
                "give it the adapters and heads of the earlier tasks first"
            )

    def _load_checkpoint(
        self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        """Lightning gets the checkpoint if it is this task's, and else one that does nothing."""

        def read(file: Any) -> dict[str, Any]:
            return original(file, *args, **kwargs)

        contents = read(path)
        if self.start is not None:  # The Tuner goes back to a checkpoint of its own.
            return contents
        if self.key not in contents.get("callbacks", ()):
            if self.continual.tasks:
                raise ValueError(
                    f"{path} was saved without ContinualCallback, and may undo the tasks that "
                    "have ended: load its weights yourself, and give no ckpt_path"
                )
            return contents
        given = self._checkpoint(str(path), contents)
        start, stored = self._take_up(given, read), given.state.get("lightning", {})
        if start.action == "resume":
            self.spent = stored.get("spent", self.spent)
            self.trainer.should_stop = stored.get("stops", False)  # as by early stopping
            if "position" in stored:
                self.position.stored = of_this_rank(stored["position"], self.group)
        elif start.action == "begin":
            # A limit that was raised counts on from the checkpoint's, as is usual in Lightning.
            counted = {
                "max_epochs": self.trainer.current_epoch,
                "max_steps": self.trainer.global_step,
            }
            for name, limit in stored.get("limits", {}).items():
                if limit is not None and 0 < limit < (self.limits[name] or 0):
                    self.spent[name] = max(0, limit - counted[name])  # The trainer may be reused.
        self._set_limits(self.spent)
        if start.action == "resume":
            return contents
        self._restore_savers(start, given)
        datamodule, precision = self.trainer.datamodule, self.trainer.precision_plugin
        dropped = (*_PROGRESS, type(datamodule).__qualname__, type(precision).__qualname__)
        kept = (start.weights or given).contents
        return {key: part for key, part in kept.items() if key not in dropped} | {
            "state_dict": self.module.state_dict(),
            "optimizer_states": [],
            "lr_schedulers": [],
        }

    def _restore_savers(self, start: Start, given: Checkpoint) -> None:
        states = (start.state or given).contents["callbacks"]
        for saver in (saver for saver in self._savers() if saver.state_key in states):
            state = states[saver.state_key]
            if start.action == "skip":  # `test(ckpt_path="best")` may follow.
                saver.load_state_dict(state)
            elif (
                state["dirpath"] == saver.dirpath
            ):  # Else last.ckpt would stay behind last-v1.ckpt.
                saver.last_model_path = state["last_model_path"]

    def _set_limits(self, spent: dict[str, int]) -> None:
        loop = self.trainer.fit_loop
        for owner, name in ((loop, "max_epochs"), (loop.epoch_loop, "max_steps")):
            if self.spent[name]:
                setattr(owner, name, self.limits[name] - spent[name])

    def _before_optimizers(self, original: Callable[..., Any], *args: Any) -> None:
        if self.start is None:
            self._take_up(None, None)
        original(*args)

    def _setup_data(self, original: Callable[[], None]) -> None:
        if self.trainer.train_dataloader is None:
            self.position.open(self._loader)
        original()

    def _run(self, original: Callable[[], None]) -> None:
        assert self.start is not None
        if self.start.action == "skip":
            return
        original()
        if self.start.action == "resume" and not self._has_begun:
            # From a task's last step Lightning calls no hook, not even one that averages weights.
            self.trainer.fit_loop.on_run_start()
            self.trainer.fit_loop.on_run_end()

    def begin(self) -> None:
        loader, self._has_begun = self.trainer.train_dataloader, True
        self.continual.begin_task(loader, self.group, lambda: self._read(loader))
        self.position.on_train_start()

    def end(self) -> None:
        assert self.start is not None
        if self.start.action == "skip":
            stored = self.start.state.state.get("lightning", {}) if self.start.state else {}
            if "position" in stored:
                set_random_state(of_this_rank(stored["position"], self.group)["now"], self._loader)
            return
        if not self.continual.task_steps:
            return
        device, self.position.is_within_step = self.module.device, False
        self.module.to(self.trainer.strategy.root_device)  # Lightning has moved it to the CPU.
        self.continual.end_task(
            lambda: self._read(self.trainer.train_dataloader),
            lambda: self._read(self.test, RunningStage.TESTING),
            self._score,
        )
        self.module.to(device)
        if not self.trainer.fast_dev_run:
            self._save_end()

    def _read(self, loader: Any, stage: RunningStage = RunningStage.TRAINING) -> Iterator[Any]:
        """The module's transfer hooks ask the trainer whether to augment."""
        trainer, module = self.trainer, self.module
        for batch in leaving_its_generators(loader):
            modes, before = (
                [(part, part.training) for part in module.modules()],
                trainer.state.stage,
            )
            trainer.state.stage = stage
            try:
                if stage is RunningStage.TESTING:
                    module.eval()
                batch = trainer.precision_plugin.convert_input(batch)
                batch = trainer.strategy.batch_to_device(module._on_before_batch_transfer(batch))
            finally:
                trainer.state.stage = before
                for part, training in modes:
                    part.training = training
            yield batch

    def _scoring_call(self) -> str | None:
        calls = {"test_step": "test", "validation_step": "validate"}
        return next(
            (call for step, call in calls.items() if is_overridden(step, self.module)), None
        )

    def _score(self, loader: Any) -> dict[str, float]:
        """A second trainer keeps these from the callbacks and the log. Each rank reads all."""
        device = self.trainer.strategy.root_device
        scorer: Any = Trainer(
            accelerator=type(self.trainer.accelerator)(),
            devices=1 if device.index is None else [device.index],
            plugins=[self.trainer.precision_plugin, LightningEnvironment()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            inference_mode=False,
        )
        with own_randomness(loader=loader), contextlib.ExitStack() as undo:
            undo.callback(setattr, self.module, "trainer", self.trainer)
            undo.enter_context(replaced(self.module, "configure_callbacks", _nothing))
            if (datamodule := self.trainer.datamodule) is not None:
                scorer.datamodule = datamodule  # It serves only with its transfer hooks.
                for hook in ("prepare_data", "setup", "teardown"):
                    undo.enter_context(replaced(datamodule, hook, _nothing))
            results = getattr(scorer, self._scoring_call() or "")(
                self.module, loader, verbose=False
            )
        return {name: value for result in results for name, value in result.items()}

    def _savers(self) -> list[ModelCheckpoint]:
        return [s for s in self.trainer.checkpoint_callbacks if isinstance(s, ModelCheckpoint)]

    def _save_end(self) -> None:
        """Writes the task's end, and lets the checkpoints of its last step know of it."""
        trainer = self.trainer
        savers = [
            saver
            for saver in self._savers()
            if not saver.save_weights_only and (saver.save_top_k or saver.save_last)
        ]
        for folder in dict.fromkeys(str(saver.dirpath) for saver in savers):
            trainer.save_checkpoint(_end_path(folder, self.continual.tasks - 1), False)
        state = self.continual.state_dict() | {"lightning": self._shared}
        for saver in savers:
            if saver.last_model_path:
                trainer.save_checkpoint(saver.last_model_path, False)
            path = saver.best_model_path
            if path and trainer.is_global_zero and saver._last_checkpoint_saved:
                contents = trainer.strategy.checkpoint_io.load_checkpoint(path, weights_only=False)
                stored = contents["callbacks"][self.key]["counts"][0], contents["global_step"]
                if stored == (self.continual.tasks - 1, trainer.global_step):
                    contents["callbacks"][self.key] = state
                    trainer.strategy.save_checkpoint(contents, path)
        trainer.strategy.barrier()


def _end_path(folder: str, task: int) -> str:
    return os.path.join(folder, f"task-{task}", _END)


def _with_own_randomness(original: Callable[[], Any]) -> Any:
    """A resumed run may leave a validation out, so none may move the generators."""
    with own_randomness():
        return original()


def _nothing(*_: Any, **__: Any) -> list[Any]:
    return []
