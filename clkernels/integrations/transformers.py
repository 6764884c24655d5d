"""Continual learning under the `Trainer` of transformers."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from clkernels.integrations.continual import Continual
from clkernels.optim.refresh import Refresh

__all__ = ["Continual", "ContinualTrainer"]

_STATE_FILE = "continual.pt"


class ContinualTrainer(Trainer):
    """A `Trainer` for which each call of `train` is one task.

    To extend another trainer, derive from both: `class Mine(ContinualTrainer, Seq2SeqTrainer)`.

    Args:
        continual: the same object for every task. The other arguments are `Trainer`'s.
    """

    def __init__(self, *args: Any, continual: Continual, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.continual = continual
        self._micro_batches: list[Any] = []

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trains as usual, then ends the task on `train_dataset`."""
        self._refuse_unsupported()
        group = torch.distributed.group.WORLD if self.args.world_size > 1 else None
        self.continual.begin_task(self.get_train_dataloader(), group)
        if resume_from_checkpoint:
            self._load_continual(resume_from_checkpoint)
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        self.continual.end_task(
            lambda: map(dict, self.get_train_dataloader()),
            lambda: map(dict, self.get_eval_dataloader()),
        )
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

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        # A callback's `on_save` would come only after the older checkpoints were deleted.
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            torch.save(self.continual.state_dict(), Path(output_dir, _STATE_FILE))

    def _load_continual(self, checkpoint: Any) -> None:
        folder = get_last_checkpoint(self.args.output_dir) if checkpoint is True else checkpoint
        if folder is None:
            return  # `Trainer` reports it
        if not (path := Path(folder, _STATE_FILE)).is_file():
            raise FileNotFoundError(
                f"{folder} has no {_STATE_FILE}, so the earlier tasks would be lost: resume from a "
                "checkpoint that ContinualTrainer wrote without save_only_model"
            )
        self.continual.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))

    def _refuse_unsupported(self) -> None:
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise ValueError("clkernels needs whole parameters: use DDP, not DeepSpeed or FSDP")
        if self.model_init is not None or self.model is not self.continual.model:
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
