"""`--jobs`: a sweep's runs in a pool of processes. It loads no torch until a pool starts."""

import concurrent.futures
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

from cltrain.errors import RunError

if TYPE_CHECKING:
    from cltrain.sweeping.job import Ending, Job

# A plain fork is unsafe once this process has used CUDA or OpenMP.
_START = "forkserver" if sys.platform == "linux" else "spawn"
_device: str | None = None
"""In a worker, the GPU that it has been given."""


def warm_up() -> None:
    """Has the workers' common parent load torch, while this process does the same."""
    if _START == "forkserver":
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload(["cltrain.sweeping.job"])
        forkserver.ensure_running()


def shares(workers: int, gpus: int, cores: int) -> list[tuple[str | None, int]]:
    """Each worker's GPU and number of threads. All get as many, so that they round alike."""
    threads = max(1, cores // workers)
    return [(f"cuda:{n % gpus}" if gpus else None, threads) for n in range(workers)]


class Pool:
    """Runs so many jobs at a time. If this process stops or dies, each run saves and ends."""

    def __init__(self, workers: int) -> None:
        self.workers = workers

    def __call__(self, jobs: Sequence["Job"]) -> Generator[tuple["Job", "Ending"], None, None]:
        import torch

        warm_up()
        context = multiprocessing.get_context(_START)
        places, (lifeline, held_end) = context.SimpleQueue(), context.Pipe(duplex=False)
        threads = torch.get_num_threads()
        cores = threads * self.workers if "OMP_NUM_THREADS" in os.environ else threads
        count = min(self.workers, len(jobs))
        for place in shares(self.workers, torch.cuda.device_count(), cores)[:count]:
            places.put(place)
        pool = concurrent.futures.ProcessPoolExecutor(count, context, _begin, (places, lifeline))
        try:
            futures = {pool.submit(_work, job): job for job in jobs}
            for future in concurrent.futures.as_completed(futures):
                ending, warned = future.result()
                for message, category in warned:
                    warnings.warn(message, category, stacklevel=1)
                yield futures[future], ending
            pool.shutdown()
        except concurrent.futures.BrokenExecutor as error:
            raise RunError(
                "a run's process was killed, perhaps because memory ran out. Start the sweep "
                "again to go on from the checkpoints, with fewer --jobs if so"
            ) from error
        finally:
            held_end.close()
            pool.shutdown(cancel_futures=True)
            lifeline.close()


def _begin(places: Any, lifeline: Any) -> None:
    import torch

    global _device
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C arrives through the lifeline.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _device, threads = places.get()
    torch.set_num_threads(threads)
    threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()


def _end_with_parent(lifeline: Any) -> None:
    multiprocessing.connection.wait([lifeline])
    # A run puts the signal off until its checkpoint is written, and drops it if that write fails.
    while True:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.5)


def _work(job: "Job") -> tuple["Ending", list[tuple[str, type[Warning]]]]:
    import torch

    from cltrain.strategy.suiting import resolve
    from cltrain.sweeping.job import carry_out

    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        if _device is not None and resolve(job.options).config.device in ("auto", "cuda"):
            stack.enter_context(torch.cuda.device(_device))
        ending = carry_out(job, device=_device)
    return ending, [(str(warning.message), warning.category) for warning in caught]
