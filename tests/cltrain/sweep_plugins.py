"""Plug-ins that act on their own process in the middle of a run, for the tests of sweeps."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch

import cltrain


class Probe(cltrain.Plugin):
    """Notes each task that begins in tasks.log. Once, it acts at the start of a second task."""

    @dataclass(frozen=True)
    class Options:
        run: str = ""
        """What the log calls the run, beside its seed."""

    def begin_task(self, task):
        with Path("tasks.log").open("a") as log:
            log.write(f"{self.options.run} {torch.initial_seed()} {task.index}\n")
        if task.index != 1:
            return
        try:
            Path("order").rename(taken := Path("order.taken"))  # Only one process succeeds.
        except FileNotFoundError:
            return
        if (order := taken.read_text()) == "wait":
            while taken.exists():
                time.sleep(0.02)
        elif order == "kill the parent":
            os.kill(int(Path("parent").read_text()), signal.SIGKILL)
            while not self._is_stopping():
                time.sleep(0.02)
        else:
            os.kill(os.getpid(), signal.Signals[order])

    @staticmethod
    def _is_stopping():
        return signal.getsignal(signal.SIGTERM).__self__.received is not None
