"""Keeping the processes that read ahead alive while a run saves its checkpoint.

Slurm, systemd and `timeout` send SIGTERM to every process of a job. torch would answer a worker's
death with an error in the middle of a step.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

_STOPS = signal.SIGINT, signal.SIGTERM


def started(loader: DataLoader[Any]) -> Iterator[Any]:
    """The loader's batches, from workers that obey no signal to stop but their parent's."""
    if not loader.num_workers or not hasattr(signal, "sigwaitinfo"):
        return iter(loader)
    loader.worker_init_fn = _obey_parent_only
    # A forked worker inherits the mask, and so is safe from its first moment.
    start = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS if start == "fork" else ())
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _obey_parent_only(_worker: int) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        while signal.sigwaitinfo(_STOPS).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    threading.Thread(target=wait, daemon=True).start()
