"""Where a sweep's runs take place: in a pool of processes, or as Slurm's job arrays."""

import concurrent.futures
import contextlib
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import shutil
import signal
import threading
import time
import warnings
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import torch

from cltrain.errors import InputError, RunError, notify
from cltrain.options.sweep_file import SlurmOptions
from cltrain.strategy.resolving import resolve_for_data
from cltrain.sweep import START_METHOD, start_forkserver
from cltrain.sweep.job import Ending, Job, carry_out

LOGS = "slurm"
CLUSTER = "slurm"
_LONGEST_ARRAY = 1000  # by Slurm's default MaxArraySize
_POLL_SECONDS = 2
_WARNING_SECONDS = 90
_device: str | None = None
"""In a worker, the GPU that it has been given."""


def shares(workers: int, gpus: int, cores: int) -> list[tuple[str | None, int]]:
    """Each worker's GPU and number of threads. All get as many, so that they round alike."""
    threads = max(1, cores // workers)
    return [(f"cuda:{n % gpus}" if gpus else None, threads) for n in range(workers)]


class Local:
    """Runs so many jobs at a time. If this process stops or dies, each run saves and ends."""

    def __init__(self, workers: int) -> None:
        self.workers = workers

    def __call__(self, jobs: Sequence[Job]) -> Generator[tuple[Job, Ending], None, None]:
        if not jobs:
            return
        start_forkserver()
        context = multiprocessing.get_context(START_METHOD)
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


def _work(job: Job) -> tuple[Ending, list[tuple[str, type[Warning]]]]:
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        if _device is not None and resolve_for_data(job.options).config.device in ("auto", "cuda"):
            stack.enter_context(torch.cuda.device(_device))
        ending = carry_out(job, device=_device)
    return ending, [(str(warning.message), warning.category) for warning in caught]


def check_usable() -> None:
    """Refuses --launcher slurm where no job could be submitted."""
    if importlib.util.find_spec("submitit") is None:
        raise InputError("--launcher slurm needs its package: pip install submitit")
    if CLUSTER == "slurm" and not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError("--launcher slurm needs sbatch and srun: run it on the cluster")


class Slurm:
    """Submits jobs and waits for them. If it is interrupted, it cancels those that are left."""

    def __init__(self, root: Path, options: SlurmOptions, jobs: int | None, gpus: int) -> None:
        self.logs, self.options = root / LOGS, options
        self.parameters = {
            "name": "clkernels",
            "timeout_min": options.minutes,
            "cpus_per_task": options.cpus,
            "gpus_per_node": (gpus if options.gpus is None else options.gpus) or None,
            "mem_gb": options.memory,
            "slurm_array_parallelism": jobs or _LONGEST_ARRAY,
            "slurm_signal_delay_s": min(_WARNING_SECONDS, 15 * options.minutes),
            "slurm_additional_parameters": {"requeue": True},
        } | {
            f"slurm_{name}": getattr(options, name)
            for name in ("partition", "account", "qos", "constraint")
        }
        self.one_array_at_a_time = jobs is not None

    def __call__(self, jobs: Sequence[Job]) -> Generator[tuple[Job, Ending], None, None]:
        size = _LONGEST_ARRAY if self.one_array_at_a_time else max(1, len(jobs))
        for start in range(0, len(jobs), size):
            yield from self._run(jobs[start : start + size])

    def _run(self, jobs: Sequence[Job]) -> Generator[tuple[Job, Ending], None, None]:
        import submitit
        from submitit.core.utils import FailedJobError, FailedSubmissionError, UncompletedJobError

        limit = {f"{CLUSTER}_max_num_timeout": self.options.requeues}
        executor = submitit.AutoExecutor(self.logs, cluster=CLUSTER, **limit)
        executor.update_parameters(**{k: v for k, v in self.parameters.items() if v is not None})
        left: dict[Any, Job] = {}
        try:
            for start in range(0, len(jobs), _LONGEST_ARRAY):
                array = jobs[start : start + _LONGEST_ARRAY]
                try:
                    left |= zip(executor.map_array(_Task(), array), array, strict=True)
                except (FailedJobError, FailedSubmissionError) as error:
                    cause = " ".join(str(error).split())
                    raise RunError(f"Slurm refused the jobs: {cause}") from error
            notify(f"the jobs are submitted, and their logs go to {self.logs}")
            for done in submitit.helpers.as_completed(list(left), poll_frequency=_POLL_SECONDS):
                job = left.pop(done)
                try:
                    ending = done.result()
                except UncompletedJobError:
                    error_text = f"the job {done.job_id} failed: see {done.paths.stderr}"
                    ending = Ending("failed", error=error_text)
                yield job, ending
        finally:
            for submitted in left:
                submitted.cancel(check=False)


class _Task:
    """What a node runs. submitit requeues it on SIGUSR2, which must wait for the checkpoint."""

    def __call__(self, job: Job) -> Ending:
        import submitit

        warning, asked = submitit.JobEnvironment._usr_sig(), []

        def stop(number: int, _frame: object) -> None:
            asked.append(number)
            if len(asked) == 1:  # A second Ctrl-C would not wait for the checkpoint.
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        requeue: Any = signal.signal(warning, stop)
        try:
            return carry_out(job, progress=True)
        except (InputError, RunError) as error:
            return Ending("failed", error=str(error))
        except KeyboardInterrupt:
            if not asked:
                # SIGTERM has stopped it. If the job is pre-empted and not cancelled, more follows.
                with contextlib.suppress(KeyboardInterrupt):
                    time.sleep(_WARNING_SECONDS)
            if asked:
                requeue(warning, None)
            raise
        finally:
            signal.signal(warning, signal.SIG_IGN)  # It has nothing left to save.

    def checkpoint(self, job: Job) -> Any:
        """What submitit queues again: the same job, which then finds its checkpoint."""
        import submitit

        return submitit.helpers.DelayedSubmission(self, job)
