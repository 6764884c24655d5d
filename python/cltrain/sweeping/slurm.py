"""`--launcher slurm`: a sweep's runs as job arrays, through submitit."""

import contextlib
import importlib.util
import shutil
import signal
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from cltrain.config.launching import SlurmOptions
from cltrain.errors import InputError, RunError, notify
from cltrain.sweeping.job import Ending, Job, carry_out

LOGS = "slurm"
CLUSTER = "slurm"
_LONGEST_ARRAY = 1000  # by Slurm's default MaxArraySize
_POLL_SECONDS = 2
_WARNING_SECONDS = 90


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
        size = _LONGEST_ARRAY if self.one_array_at_a_time else len(jobs)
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
