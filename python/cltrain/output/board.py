"""`--tensorboard`."""

import importlib.util
from pathlib import Path

from cltrain.errors import InputError
from cltrain.output import storage


def check_usable(out: Path | None) -> None:
    """Refuses --tensorboard if it has no folder to log to, or is not installed."""
    if out is None:
        raise InputError("tensorboard needs out=, the folder to log to")
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs its package: pip install tensorboard")


class Board:
    """Logs a run's figures for TensorBoard. Without a folder it does nothing."""

    def __init__(self, out: Path | None, steps: int) -> None:
        self.writer = None
        if out is not None:
            from torch.utils.tensorboard import SummaryWriter

            # What was logged after the checkpoint that a run resumes from is dropped.
            self.writer = SummaryWriter(str(out / storage.TENSORBOARD), purge_step=steps + 1)

    def log(self, steps: int, figures: dict[str, float | None]) -> None:
        for name, value in figures.items():
            if self.writer is not None and value is not None:
                self.writer.add_scalar(name, value, steps)

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()
