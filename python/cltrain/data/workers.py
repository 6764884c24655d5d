"""The processes that read streamed batches ahead. They are started once, and kept for a run."""

import collections
import contextlib
import contextvars
import multiprocessing
import os
import random
import signal
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_MOST_WORKERS = 8
# Slurm, systemd and `timeout` signal every process of a job. The workers must outlive that, so that
# the run can finish its step and save a checkpoint.
_STOPS = signal.SIGINT, signal.SIGTERM
_pools = contextvars.ContextVar["dict[Reader, ProcessPoolExecutor] | None"]("pools", default=None)
_read_in_worker: Callable[[Tensor], Tensor]


@contextlib.contextmanager
def keeping_workers() -> Iterator[None]:
    """Within the block, a `Reader` may start workers. They end with the block."""
    pools: dict[Reader, ProcessPoolExecutor] = {}
    token = _pools.set(pools)
    try:
        yield
    finally:
        _pools.reset(token)
        for unsplit in pools.values():
            unsplit.shutdown(cancel_futures=True)


@dataclass(frozen=True, eq=False)
class Reader:
    """Reads batches of inputs by their row numbers. Several passes may share its workers."""

    read: Callable[[Tensor], Tensor]
    workers: int | None = 0
    """If it is None, there are some for a GPU, which would idle, and none for a CPU."""

    def __call__(self, batches: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
        """Yields each batch's inputs on the CPU, for use on `device`."""
        count = _usual_workers(device) if self.workers is None else self.workers
        if (pools := _pools.get()) is None or not count or len(batches) < 2:
            yield from map(self.read, batches)
            return
        if self not in pools:
            pools[self] = _started(count, self.read)
        ahead = collections.deque[Future[Tensor]]()
        for rows in batches:
            ahead.append(pools[self].submit(_work, rows.numpy()))
            if len(ahead) > 2 * count:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _forks() -> bool:
    usual = multiprocessing.get_all_start_methods()[0]
    return (multiprocessing.get_start_method(allow_none=True) or usual) == "fork"


def _usual_workers(device: torch.device) -> int:
    # Without fork, a worker imports the user's script again, which may start another run.
    if device.type == "cpu" or not _forks() or multiprocessing.current_process().daemon:
        return 0
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(0, min(_MOST_WORKERS, cores - 1))


def _started(count: int, read: Callable[[Tensor], Tensor]) -> ProcessPoolExecutor:
    unsplit = ProcessPoolExecutor(count, initializer=_become_worker, initargs=(read,))
    if _forks():  # A forked worker inherits the mask, and so is safe from its first moment.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        try:
            unsplit.submit(os.getpid)  # The first job forks them all.
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return unsplit


def _become_worker(read: Callable[[Tensor], Tensor]) -> None:
    """The worker obeys no signal but its parent's, and ends if the parent is killed."""
    global _read_in_worker
    _read_in_worker, parent = read, multiprocessing.parent_process()
    assert parent is not None
    torch.set_num_threads(1)

    def end_on_signal() -> None:
        while signal.sigwaitinfo(_STOPS).si_pid != parent.pid:
            pass
        os._exit(0)

    def end_with_parent() -> None:
        parent.join()
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        threading.Thread(target=end_on_signal, daemon=True).start()
    threading.Thread(target=end_with_parent, daemon=True).start()


def _work(rows: np.ndarray) -> Tensor:
    # What a Dataset draws at random must not depend on which worker gets the batch.
    seed = zlib.crc32(rows.tobytes())
    for seed_with in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed_with(seed)
    return _read_in_worker(torch.from_numpy(rows))
