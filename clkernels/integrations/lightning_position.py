"""Where a fit is in its data and its random numbers. Lightning's checkpoints hold neither."""

from collections.abc import Callable, Iterator
from typing import Any

from clkernels.analysis.preserve_state import random_state, set_random_state


class Position:
    """Notes the generators' states, and on resuming reads the loader up to where it was.

    Lightning would start a broken epoch from its first batch, and shuffle it in another way.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.stored: dict[str, Any] | None = None
        """What `state` returned in the run to resume."""
        self.opened: dict[str, Any] | None = None
        """Before the first epoch's iterator was made, which is long before that epoch starts."""
        self.epoch: dict[str, Any] | None = None
        """Before the epoch's first batch."""
        self.step: dict[str, Any] | None = None
        """After the epoch's last whole step, if it has had one."""
        self.is_within_step = False

    def state(self) -> dict[str, Any]:
        now = self.step if self.is_within_step else random_state(self.trainer.train_dataloader)
        return {"opened": self.opened, "epoch": self.epoch, "now": now}

    def open(self, loader: Any) -> None:
        self.opened = random_state(loader)

    def on_train_start(self) -> None:
        if self.stored is not None and self.stored["now"] is not None:
            set_random_state(self.stored["now"], self.trainer.train_dataloader)

    def end_batch(self, *, ends_step: bool) -> None:
        if ends_step:
            self.step = random_state(self.trainer.train_dataloader)
        self.is_within_step = not ends_step

    def start_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """In place of the epoch loop's `on_run_start`, which makes the epoch's iterator."""
        stored, self.stored, loader = self.stored, None, self.trainer.train_dataloader
        progress = self.trainer.fit_loop.epoch_loop.batch_progress
        if stored and stored["epoch"] and (progress.current.ready or stored["now"] is None):
            self.opened, self.epoch = stored["opened"], stored["epoch"]
            # The gradients of a step's first micro-batches are in no checkpoint.
            if not progress.is_last_batch:
                progress.increment_by(
                    -(progress.current.ready % self.trainer.accumulate_grad_batches)
                )
            original(fetcher)
            if not hasattr(loader, "load_state_dict"):  # Lightning restores such a loader.
                self._read_up_to(fetcher, progress.current.ready)
            self.step = stored["now"]
            if progress.current.ready:
                set_random_state(stored["now"], loader)
            return
        if self.epoch is not None or stored is not None:
            self.opened = None
        self.epoch = random_state(loader)
        if stored is not None and not isinstance(loader, Iterator):
            iter(fetcher)  # Lightning made it before the generators were restored.
        original(fetcher)
        self.step = None

    def _read_up_to(self, fetcher: Any, batches: int) -> None:
        assert self.epoch is not None
        loader = self.trainer.train_dataloader
        if isinstance(loader, Iterator):  # It cannot start again, and has had a batch taken.
            fetcher.fetched -= batches
        else:
            if self.opened and getattr(loader, "persistent_workers", False):
                loader._iterator = None  # Only a loader's first iterator draws the workers' seed.
            set_random_state(self.opened or self.epoch, loader)
            iter(fetcher)
            if self.opened:
                set_random_state(self.epoch, loader)
        for _ in range(batches):
            if not fetcher.done:
                next(fetcher)
