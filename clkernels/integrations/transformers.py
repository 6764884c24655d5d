"""Continual learning under the `Trainer` of transformers."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerState
from transformers.trainer_utils import SaveStrategy, TrainOutput

from clkernels import distributed
from clkernels.analysis.preserve_state import own_randomness, random_state, set_random_state
from clkernels.integrations import adapters, trainer_folder
from clkernels.integrations.continual import Continual
from clkernels.integrations.history import Checkpoint
from clkernels.integrations.per_rank import of_all_ranks, of_this_rank
from clkernels.optim.refresh import Refresh

__all__ = ["Continual", "ContinualTrainer"]

_SETTINGS = ("seed", "learning_rate", "num_train_epochs", "max_steps", "train_batch_size")
_SPEEDS = ("runtime", "samples_per_second", "steps_per_second", "model_preparation_time")


class ContinualTrainer(Trainer):
    """A `Trainer` for which each call of `train` is one task.

    To extend another trainer, derive from both: `class Mine(ContinualTrainer, Seq2SeqTrainer)`.

    Args:
        continual: the same object for every task. The other arguments are `Trainer`'s.
        task: the task's number from 0, where its data does not tell it from the others.
    """

    def __init__(
        self, *args: Any, continual: Continual, task: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.continual, self.task_number = continual, task
        self._micro_batches: list[Any] = []
        self._started_at: tuple[int, int] | None = None
        """The tasks and the steps at which this call began, until it first saves."""
        self._trained_in: str | None = None
        """The checkpoint to resume from, if it is that of the task's last step."""

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trains as usual, then ends the task. A task that a checkpoint has ended is skipped."""
        self._refuse_unsupported()
        continual, given = self.continual, self._checkpoint(resume_from_checkpoint)
        settings = {name: getattr(self.args, name) for name in _SETTINGS}
        model_name = getattr(getattr(self.model, "config", None), "name_or_path", "")
        start = continual.take_up(
            self.train_dataset,
            self.eval_dataset,
            task=self.task_number,
            checkpoint=given,
            end_of=lambda task: given and trainer_folder.end_of(Path(given.path), task),
            load_weights=self._load_weights,
            settings=settings | {"model": model_name},
            group=self._group,
        )
        if start.action == "skip":
            return self._skip(start.state)
        self._started_at = continual.tasks, continual.task_steps
        resumed = given if start.action == "resume" else None
        self._trained_in = resumed.path if resumed and resumed.contents.get("is_trained") else None
        continual.begin_task(self.get_train_dataloader(), self._group)
        output = super().train(resumed.path if resumed else None, *args, **kwargs)
        continual.end_task(
            lambda: map(dict, self.get_train_dataloader()),
            lambda: map(dict, self.get_eval_dataloader()),
            self._score,
        )
        if self.args.save_strategy != SaveStrategy.NO:
            self._save_end(output)
        return output

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        self._micro_batches = [dict(batch) for batch in batches]
        return batches, items

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        step, count = super().training_step, super().get_batch_samples

        def backward(batches: Sequence[Any], _replayed: bool) -> None:
            _, items = count(iter(batches), len(batches), self.args.device)
            for batch in batches:
                last = batch is batches[-1]
                with contextlib.nullcontext() if last else self.accelerator.no_sync(model):
                    step(model, batch, items)

        loss = step(model, *args, **kwargs)
        if self.accelerator.sync_gradients:  # after the step's last micro-batch
            assert self.optimizer is not None
            self.continual.complete_gradients(
                self.optimizer, self._micro_batches, backward, self.accelerator.scaler
            )
        return loss

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with own_randomness():  # A resumed run may leave an evaluation out.
            return super().evaluation_loop(*args, **kwargs)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._trained_in is None:
            return super()._run_epoch(*args, **kwargs)
        self.control.should_training_stop = True  # `Trainer` would take one step too many.
        return None

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._load_rng_state(self._trained_in)
        return super()._finalize_training(*args, **kwargs)

    @property
    def _group(self) -> distributed.Group:
        return torch.distributed.group.WORLD if self.args.world_size > 1 else None

    def _score(self, data: Any) -> dict[str, float]:
        """Evaluates unseen by the callbacks and the log, which are about the present task."""
        handler, name = self.callback_handler, f"task_{id(data)}"
        before = self.eval_dataset, handler.callbacks, list(self.state.log_history)
        # With persistent workers `Trainer` keeps one loader for each name of a set.
        sets = data if isinstance(data, Mapping) else {"": data}
        self.eval_dataset = {f"{name}{key}": part for key, part in sets.items()}
        handler.callbacks, scores = [], {}
        try:
            for key in sets:
                metrics = self.evaluate(f"{name}{key}", metric_key_prefix=name)  # type: ignore[arg-type]
                for metric, value in metrics.items():
                    if metric.startswith(name) and not metric.endswith(_SPEEDS):
                        scores[f"{key}{metric.removeprefix(name)}".lstrip("_")] = value
        finally:
            self.eval_dataset, handler.callbacks, self.state.log_history = before
        return scores

    def _checkpoint(self, wanted: Any) -> Checkpoint | None:
        if not wanted:
            return None
        if wanted is not True:
            path = Path(wanted)
            has_moved = not path.exists() and self.continual.has_outgrown(str(path))
            return None if has_moved else trainer_folder.read(path)
        found = trainer_folder.latest(self._output, ends_only=self.args.save_only_model)
        is_behind = found and len(found.tasks) < self.continual.tasks
        return None if is_behind else found

    def _skip(self, end: Checkpoint | None) -> TrainOutput:
        """Leaves the trainer and the generators as the task did."""
        if end is None or "output" not in end.contents:
            return TrainOutput(0, 0.0, {})
        self.state = TrainerState.load_from_json(str(Path(end.path, trainer_folder.LAST_WRITTEN)))
        set_random_state(of_this_rank(end.contents["random"], self._group))
        return TrainOutput(*end.contents["output"])

    @property
    def _output(self) -> Path:
        return Path(self.args.output_dir or ".")

    def _contents(self, **extra: Any) -> dict[str, Any]:
        """peft saves neither p-tuning's encoder nor a trained base weight, so this does."""
        if adapters.peft_part(self.continual.model) is not None:
            names = {*self.continual.trained_names(), *dict(self.continual.model.named_buffers())}
            weights = self.continual.model.state_dict().items()
            extra["weights"] = {n: part for n, part in weights if n in names or ".lora_" in n}
            extra["marks"] = adapters.base_marks(self.continual.model)
        return self.continual.state_dict() | {"trainer": extra}

    def _make_room(self) -> None:
        if self._started_at is not None:
            if self.args.should_save:
                keeps_all = not self.args.save_total_limit
                trainer_folder.make_room(self._output, self._started_at, keeps_all=keeps_all)
            self.accelerator.wait_for_everyone()
        self._started_at = None

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._make_room()
        self.continual.share()
        if self.args.should_save:  # An earlier save of this step is no longer whole.
            (self._last_folder / trainer_folder.LAST_WRITTEN).unlink(missing_ok=True)
        super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        # A callback's `on_save` would come only after the older checkpoints were deleted.
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            contents = self._contents(is_trained=self.control.should_training_stop)
            trainer_folder.write(Path(output_dir), contents)

    @property
    def _last_folder(self) -> Path:
        return self._output / f"checkpoint-{self.state.global_step}"

    def _save_end(self, output: TrainOutput) -> None:
        self._make_room()
        folder = trainer_folder.end_folder(self._output, self.continual.tasks - 1)
        self.save_model(str(folder), _internal_call=True)
        states = of_all_ranks(random_state(), self._group)
        if self.args.should_save:
            self.state.save_to_json(str(folder / trainer_folder.LAST_WRITTEN))
            contents = self._contents(output=tuple(output), random=states)
            trainer_folder.write(folder, contents)
            if (self._last_folder / trainer_folder.STATE_FILE).is_file():
                trainer_folder.write(self._last_folder, contents)  # It then serves on its own.
        self.accelerator.wait_for_everyone()

    def _load_weights(self, checkpoint: Checkpoint) -> None:
        if "weights" not in checkpoint.contents:
            return super()._load_from_checkpoint(checkpoint.path)
        if merged := adapters.changed_bases(self.continual.model, checkpoint.contents["marks"]):
            raise ValueError(
                f"the adapters in {checkpoint.path} were trained on another base weight of "
                f"{min(merged)}. If adapters are merged between tasks, run the loop from its "
                "first task: it skips those that have ended, and merges them again"
            )
        weights = checkpoint.contents["weights"]
        if unknown := sorted(weights.keys() - self.continual.model.state_dict().keys()):
            raise ValueError(
                f"{checkpoint.path} holds {unknown[0]}, which the model lacks: add the earlier "
                "tasks' adapters first"
            )
        self.continual.model.load_state_dict(weights, strict=False)
        return None

    def _load_from_checkpoint(self, *_: Any, **__: Any) -> None:
        """`train` has loaded the weights. `Trainer` would leave only the first adapter active."""

    def _load_best_model(self) -> None:
        folder = Path(self.state.best_model_checkpoint or "")
        if adapters.peft_part(self.continual.model) is None or self.args.save_only_model:
            return super()._load_best_model()
        return self._load_weights(trainer_folder.read(folder))

    def _refuse_unsupported(self) -> None:
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise ValueError("clkernels needs whole parameters: use DDP, not DeepSpeed or FSDP")
        if self.model_init is not None or not self.continual.follow(self.model):
            raise ValueError("Continual and the trainer need the same model, without model_init")
        if any(word in str(self.args.optim).lower() for word in ("lomo", "layerwise")):
            raise ValueError(
                f"{self.args.optim} steps during the backward pass, before the gradient is "
                "complete: choose another optim"
            )
        if isinstance(self.optimizer, Refresh):
            raise ValueError("give the trainer a plain optimizer, and Continual refresh=True")
        tests = self.eval_dataset
        if self.continual.tracker is not None and (tests is None or isinstance(tests, Mapping)):
            raise ValueError("the tracker needs the task's test set: give one eval_dataset")
