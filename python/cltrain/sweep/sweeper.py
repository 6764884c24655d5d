"""A sweep from start to end: the tuning runs, the choice among them, and the test runs."""

import contextlib
import dataclasses
import statistics
import uuid
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path

from cltrain.errors import InputError
from cltrain.options.sweep_file import TuneOptions
from cltrain.progress import display
from cltrain.store import notes, results
from cltrain.store.folder import FolderLock
from cltrain.strategy.resolving import resolve_for_data
from cltrain.sweep import launchers
from cltrain.sweep.job import Ending, Job, carry_out
from cltrain.sweep.reuse import Reuse, claimed, request_of
from cltrain.sweep.study import PlannedRun, Search, Study

Launcher = Callable[[Sequence[Job]], Generator[tuple[Job, Ending], None, None]]


class Sweep:
    """Carries out a study in a folder, beside any other processes that do the same."""

    def __init__(self, study: Study, root: Path, overwrite: bool) -> None:
        self.study, self.root, self.overwrite = study, root, overwrite
        self.start, self.reuse = uuid.uuid4().hex, Reuse()
        self.console = display.console(stderr=True)
        self.is_serial = study.launch.launcher == "local" and (study.launch.jobs or 1) == 1
        self.launcher = self._one_by_one if self.is_serial else _launcher(study, root)

    def run(self) -> int:
        """Prints the results, and returns the command's exit code."""
        study = self.study
        runs = {run.folder: run for run in study.runs}
        note = notes.Note(layout=study.layout, names=study.names)
        noted = {
            place: dataclasses.replace(note, position=n, published=study.published_for(run))
            for n, (place, run) in enumerate(runs.items())
        }
        trials = [run for s in study.searches for each in s.trials.values() for run in each]
        trial_note = dataclasses.replace(note, is_trial=True)
        scored = self._stage("tuning", trials, {run.folder: trial_note for run in trials})
        for search in study.searches:
            if (choice := choose(search, scored, study.tune)) is None:
                self.console.print(
                    f"{search.name} is not tested: a tuning run failed, or all diverged",
                    soft_wrap=True,
                )
                for run in search.runs:
                    del runs[run.folder]
                continue
            self.console.print(f"{search.name}: chose {choice.chosen}", soft_wrap=True)
            for run in search.test_runs(choice.chosen):
                runs[run.folder] = run
                noted[run.folder] = dataclasses.replace(noted[run.folder], choice=choice)
        endings = self._stage("run", list(runs.values()), noted)
        if runs:
            self._show(list(runs.values()), endings)
        finished = sum(ending.status == "finished" for ending in endings.values())
        return int(finished < len(study.runs))

    def _stage(
        self, title: str, runs: Sequence[PlannedRun], noted: Mapping[Path, notes.Note]
    ) -> dict[Path, Ending]:
        """Sees every run to its end, whichever process does it."""
        jobs = [self._job(run, noted[run.folder]) for run in runs]
        requests = {job.folder: job.request for job in jobs}
        planned = {job.folder: run for job, run in zip(jobs, runs, strict=True)}
        endings: dict[Path, Ending] = {}
        with (
            claimed(self.root, requests, overwrite=self.overwrite, are_trials=title == "tuning"),
            display.progress_bar(shown=not self.is_serial and bool(jobs)) as bar,
        ):
            row = bar.add_task(title, total=len(jobs))
            console = self.console if bar.disable else bar.console

            def end(job: Job, ending: Ending) -> None:
                endings[planned[job.folder].folder] = ending
                line = f"{title} {len(endings)}/{len(jobs)}, {job.folder}: {_told(ending)}"
                console.print(line, soft_wrap=True)
                bar.advance(row)
                if ending.reused:
                    _renew_note(job)

            pending = jobs
            while pending:
                # All are checked first, so that a folder of other results stops the sweep at once.
                found = [(job, self._ended(job, planned[job.folder])) for job in pending]
                for job, ending in found:
                    if ending is not None:
                        end(job, ending)
                left, pending = [job for job, ending in found if ending is None], []
                for job in left:
                    self.reuse.check_data(planned[job.folder].settings.config)
                with contextlib.closing(self.launcher(left)) as ended:
                    for job, ending in ended:
                        if ending.status == "busy":
                            pending.append(job)
                        else:
                            end(job, ending)
                if pending:
                    folder = pending[0].folder
                    console.print(f"Waiting for the process that runs {folder}", soft_wrap=True)
                    with FolderLock(folder) as lock:
                        lock.take(waits=True)
        return endings

    def _job(self, run: PlannedRun, note: notes.Note) -> Job:
        # Another run's file of the same name may since have taken the place of this one's module.
        settings = resolve_for_data(run.options) if run.settings.files else run.settings
        request = request_of(settings, self.start)
        return Job(run.options, self.root / run.folder, note, request, self.overwrite)

    def _ended(self, job: Job, run: PlannedRun) -> Ending | None:
        if job.replaces():
            return None
        outcome = self.reuse.ended(run.settings, job.request, job.folder)
        return None if outcome is None else Ending.of(outcome, reused=True)

    def _one_by_one(self, jobs: Sequence[Job]) -> Generator[tuple[Job, Ending], None, None]:
        for job in jobs:
            self.console.print(f"Starting {job.folder}", soft_wrap=True)
            yield job, carry_out(job, progress=True)

    def _show(self, runs: Sequence[PlannedRun], endings: Mapping[Path, Ending]) -> None:
        rows: dict[str, list[tuple[str, dict[str, float] | None]]] = {}
        for run in runs:
            ending = endings[run.folder]
            rows.setdefault(run.setting or run.method, []).append((ending.status, ending.figures))
        display.show_sweep(rows, runs[0].settings.config.scenario, self.root)


def choose(
    search: Search, endings: Mapping[Path, Ending], options: TuneOptions
) -> notes.Choice | None:
    """The candidate with the best mean, or the first of several. One that diverged cannot win.

    A run that failed may succeed at the next start, so nothing is chosen until it has.
    """
    scores, key = {}, results.SUMMARY_KEYS[options.metric]
    for name, trials in search.trials.items():
        ended = [endings[run.folder] for run in trials]
        if any(ending.status == "failed" for ending in ended):
            return None
        if len(figures := [e.figures[key] for e in ended if e.figures]) == len(ended):
            scores[name] = statistics.fmean(figures)
    if not scores:
        return None
    return notes.Choice(
        setting=search.name,
        options=tuple(dict.fromkeys(key for point in search.candidates.values() for key in point)),
        chosen=max(scores, key=scores.__getitem__),
        candidates=tuple(scores),
        scores=tuple(scores.values()),
        diverged=tuple(name for name in search.trials if name not in scores),
        metric=options.metric,
        validation=options.validation,
        seeds=options.seeds,
    )


def _launcher(study: Study, root: Path) -> Launcher:
    if display.is_under_torchrun():
        raise InputError("--jobs and --launcher start their own processes: leave torchrun out")
    if study.launch.launcher == "local":
        return launchers.Local(study.launch.jobs or 1)
    launchers.check_usable()
    gpus = int(any(run.settings.config.device != "cpu" for run in study.runs))
    return launchers.Slurm(root, study.slurm, study.launch.jobs, gpus)


def _told(ending: Ending) -> str:
    if ending.reused:
        return "done already"
    return ending.error if ending.figures is None else f"{ending.figures['class_il']:.2f}%"


def _renew_note(job: Job) -> None:
    """The sweep file's names and layout may have changed since the run ended."""
    if not display.is_follower():
        # The folder may be busy or read-only, and its results are good all the same.
        with contextlib.suppress(InputError, OSError), FolderLock(job.folder) as lock:
            lock.take()
            notes.write(job.note, job.folder)
