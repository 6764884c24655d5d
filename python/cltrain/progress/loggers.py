"""`--tensorboard`, `--wandb` and `--mlflow`. Each package is loaded only if it is asked for."""

import contextlib
import importlib.util
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from cltrain.errors import InputError, RunError, notify
from cltrain.options.run import OutputOptions
from cltrain.store import folder


class Logger(Protocol):
    """One service's record of a run.

    It is built from the folder, the value of its flag, all the run's options, and the step.
    """

    def log(self, steps: int, figures: dict[str, float]) -> None: ...

    def close(self, *, failed: bool) -> None: ...


class _TensorBoard:
    def __init__(self, out: Path, _on: bool, _options: dict[str, Any], steps: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # What was logged after the checkpoint that a run resumes from is dropped.
        self.writer = SummaryWriter(str(out / folder.TENSORBOARD), purge_step=steps + 1)

    def log(self, steps: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self.writer.add_scalar(name, value, steps)

    def close(self, *, failed: bool) -> None:
        self.writer.close()


class _WeightsAndBiases:
    def __init__(self, out: Path, project: str, options: dict[str, Any], _steps: int) -> None:
        import wandb

        self.run = wandb.init(
            project=project,
            name=_run_name(out),
            dir=out,
            id=_stored_id(out / folder.WANDB_ID),
            resume="allow",
            reinit="create_new",  # A run that the caller has open is left alone.
            config=options,
            settings=wandb.Settings(console="off", quiet=True),
        )
        _store_id(out / folder.WANDB_ID, self.run.id)
        # Its own step may not go back, which ours does when a run resumes from a checkpoint.
        self.run.define_metric("*", step_metric="step")

    def log(self, steps: int, figures: dict[str, float]) -> None:
        self.run.log(figures | {"step": steps})

    def close(self, *, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


class _MLflow:
    def __init__(self, out: Path, name: str, options: dict[str, Any], _steps: int) -> None:
        import mlflow
        from mlflow.entities import Param

        self.client = mlflow.MlflowClient()
        experiment = self._experiment(name)
        if (stored := _stored_id(out / folder.MLFLOW_ID)) is not None:
            with contextlib.suppress(mlflow.MlflowException):  # It may be of another server.
                if self.client.get_run(stored).info.experiment_id == experiment:
                    self.client.update_run(stored, "RUNNING")
                    self.id = stored
                    return
        self.id = self.client.create_run(experiment, run_name=_run_name(out)).info.run_id
        _store_id(out / folder.MLFLOW_ID, self.id)
        self.client.log_batch(self.id, params=[Param(key, str(v)) for key, v in options.items()])

    def _experiment(self, name: str) -> str:
        import mlflow

        if (found := self.client.get_experiment_by_name(name)) is None:
            try:
                return self.client.create_experiment(name)
            except mlflow.MlflowException:  # Another run of the sweep may have been quicker.
                if (found := self.client.get_experiment_by_name(name)) is None:
                    raise
        return str(found.experiment_id)

    def log(self, steps: int, figures: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        self.client.log_batch(self.id, [Metric(*pair, now, steps) for pair in figures.items()])

    def close(self, *, failed: bool) -> None:
        self.client.set_terminated(self.id, "FAILED" if failed else "FINISHED")


_KINDS: dict[str, Any] = {
    "tensorboard": _TensorBoard,
    "wandb": _WeightsAndBiases,
    "mlflow": _MLflow,
}


def check_usable(config: OutputOptions, out: Path | None) -> None:
    """Refuses a logger that has no folder to log to, or is not installed."""
    for name in (name for name in _KINDS if getattr(config, name)):
        if out is None:
            raise InputError(f"{name} needs out=, the folder to log to")
        # A folder of logs with the package's name would be found too, but has no origin.
        if (found := importlib.util.find_spec(name)) is None or found.origin is None:
            raise InputError(f"--{name} needs its package: pip install {name}")


class Loggers:
    """Passes a run's figures to its loggers. One that fails is dropped, and the run goes on."""

    def __init__(self) -> None:
        self.active: dict[str, Logger] = {}

    def log(self, steps: int, figures: Mapping[str, float | None]) -> None:
        known = {name: float(value) for name, value in figures.items() if value is not None}
        for name, logger in list(self.active.items()):
            try:
                logger.log(steps, known)
            except Exception as error:
                notify(f"--{name} has failed, so the run goes on without it: {error}")
                with contextlib.suppress(Exception):
                    self.active.pop(name).close(failed=True)

    def close(self, *, failed: bool) -> None:
        for name, logger in self.active.items():
            try:
                logger.close(failed=failed)
            except Exception as error:
                notify(f"--{name} may lack the run's last figures: {error}")


@contextlib.contextmanager
def opened(
    out: Path | None, config: OutputOptions, options: dict[str, Any], steps: int
) -> Iterator[Loggers]:
    """The loggers that `config` asks for. Without a folder there are none."""
    loggers, failed = Loggers(), True
    try:
        for name, kind in _KINDS.items():
            if out is not None and (value := getattr(config, name)):
                try:
                    loggers.active[name] = kind(out, value, options, steps)
                except Exception as error:
                    raise RunError(f"--{name} cannot start: {error}") from error
        yield loggers
        failed = False
    finally:
        loggers.close(failed=failed)


def _run_name(out: Path) -> str:
    """The end of the folder's path, which in a sweep names the sweep, the setting and the seed."""
    return os.fsencode("/".join(out.parts[-3:])).decode(errors="replace")


def _stored_id(file: Path) -> str | None:
    return (file.read_text("ascii").strip() or None) if file.is_file() else None


def _store_id(file: Path, value: str) -> None:
    folder.write_whole(file, lambda stream: stream.write(value.encode()))
