"""The compared runs as a careful user writes them in torch. Nothing here imports our packages."""

import statistics

import torch

from bench.runs.plain.icarl import ICaRL
from bench.runs.plain.learner import Learner
from bench.runs.plain.prompts import KOPPA, CODAPrompt
from bench.runs.plain.replay import Replay
from bench.runs.protocol import Job, Outcome

LEARNERS: dict[str, type[Learner]] = {
    "er": Replay,
    "derpp": Replay,
    "icarl": ICaRL,
    "coda": CODAPrompt,
    "koppa": KOPPA,
}


def loop(job: Job, compiles: bool = False) -> Outcome:
    """A whole run, which scores the same samples as often as one of ours."""
    start = job.clock()
    torch.manual_seed(job.seed)
    tasks, learner, seconds = job.tasks(), LEARNERS[job.case.method](job, compiles), 0.0
    if learner.scores_ahead:
        for task in tasks:
            learner.accuracy(task, task.classes.stop)
    for task in tasks:
        if learner.scores_ahead and task.number:
            learner.accuracy(task, task.classes.stop)
        before = job.clock()
        learner.learn(task)
        seconds += job.clock() - before
        scores = [learner.accuracy(seen, task.classes.stop) for seen in tasks[: task.number + 1]]
    return Outcome(seconds, job.clock() - start, learner.steps, statistics.fmean(scores))


def bare(job: Job) -> Outcome:
    """The floor of ER and DER++: as many steps on a few batches that are ready."""
    case, tasks, learner = job.case, job.tasks(), Replay(job, False)
    (images, labels), size = tasks[0].train, case.batch_size
    batches = []
    for _ in range(16):
        count = (2 if case.method == "er" else 3) * size
        rows = torch.randint(len(labels), (count,), device=job.device)
        y, stored = labels[rows], torch.zeros(size, case.classes, device=job.device)
        targets = [y] if case.method == "er" else [y[:size], stored, y[-size:]]
        batches.append((learner.inputs(images[rows]), *targets))
    steps = case.epochs * sum(-(-len(task.train.labels) // size) for task in tasks)
    start = job.clock()
    for step in range(steps):
        learner.descend(*batches[step % len(batches)])
    return Outcome(job.clock() - start, None, steps, None)
