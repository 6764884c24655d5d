"""Whether a method gives the same result in any batch, when a step repeats, and when it resumes."""

import contextlib
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from cltrain.authoring.trial import Trial, changed, snapshot
from cltrain.data.samples import Samples
from cltrain.store import checkpoint
from cltrain.strategy.base import Strategy, overrides, predictions
from cltrain.strategy.step import Step
from cltrain.training import lifecycle
from cltrain.training.objective import Loss
from cltrain.training.stepper import Stepper
from cltrain.training.trainer import Stopped, Trainer


def fault_in_predictions(experiment: Trainer) -> str | None:
    """Predicts each test sample alone, beside its own task's samples, and beside all."""
    strategy, tests = experiment.strategy, [task.test for task in experiment.tasks]
    every = Samples.joined(tests)
    classes, scores = predicted(strategy, [every], 1)
    for company, parts in (("its own task's samples", tests), ("all samples", [every[:]])):
        other_classes, other_scores = predicted(strategy, parts, len(every))
        flipped = int((classes != other_classes).sum())
        rounding = 1e-3 * float(scores.nan_to_num(0, 0, 0).abs().max())
        if flipped or not torch.allclose(scores, other_scores, 0, rounding, equal_nan=True):
            return (
                f"A sample gets other scores alone than in a batch of {company}, and {flipped} of "
                f"{len(every)} get another class. Test batches hold one task each, so this leaks "
                "the task's identity. In `forward`, `scores` and `predict`, use nothing that is "
                "computed over the batch."
            )
    return None


@torch.no_grad()
def predicted(strategy: Strategy, parts: list[Samples], batch_size: int) -> tuple[Tensor, Tensor]:
    """Each sample's class among all classes, and the scores behind it."""
    classes, scores, has_scores = [], [], overrides(strategy, "scores")
    for samples in parts:
        for outputs in strategy.outputs(samples, batch_size):
            classes.append(predictions(strategy, outputs, [range(strategy.past_classes)])[0])
            scores.append(strategy.scores(outputs) if has_scores else outputs.logits)
    return torch.cat(classes), torch.cat(scores)


def fault_in_repeating(trial: Trial) -> str | None:
    """Differentiates every step of a run twice more, at the same weights."""
    faults: list[str] = []

    def probe(experiment: Trainer) -> None:
        stepper, descend = experiment.stepper, experiment.stepper.descend

        def repeated(step: Step) -> Loss:
            if not faults and (fault := _repeating_fault(stepper, step)):
                faults.append(f"In task {stepper.strategy.tasks_done + 1}, {fault}")
            return descend(step)

        vars(stepper)["descend"] = repeated

    trial.run(probe)
    return next(iter(faults), None)


def _repeating_fault(stepper: Stepper, step: Step) -> str | None:
    strategy = stepper.strategy
    with strategy.context.whole.keeping_modes():
        # The modules' own dropout and running statistics are not in question.
        strategy.context.whole.eval()
        strategy.training = True
        if overrides(strategy, "forward"):  # which may go by either flag
            strategy.model.training = True
        before = snapshot(strategy)
        _loss_and_gradients(stepper, step)
        # A value that the first pass only notes for `record` is the same after each later pass.
        settled, first = snapshot(strategy), _loss_and_gradients(stepper, step)
        after, second = snapshot(strategy), _loss_and_gradients(stepper, step)
    if names := changed(settled, after):
        return (
            f"each pass of the loss changes {', '.join(names)}, and refresh learning makes several "
            "passes in a step. Change state in `prepare` or `record`, which run once."
        )
    if len(first) != len(second) or not all(map(torch.equal, first, second)):
        names = changed(before, after)
        hint = f" The passes also set {', '.join(names)}." if names else ""
        return (
            "two passes over the same step gave different losses or gradients. Draw random numbers "
            f"in `prepare`, which runs once in a step, and hand them on as `batch.drawn`.{hint}"
        )
    return None


def _loss_and_gradients(stepper: Stepper, step: Step) -> list[Tensor]:
    loss = stepper.backward(step).total.detach()
    gradients = [param.grad for param in stepper.parameters() if param.grad is not None]
    return [tensor.to_dense().nan_to_num() for tensor in (loss, *gradients)]


# This falls within the second epoch of a trial's task.
_STEPS_BEFORE_STOP = 8


def _stop_soon(run: Trainer) -> None:
    """Has a run stop once within each task, and once after it."""
    first_step, learned, within = run.stepper.steps, len(run.learned), run.steps_in_task is None

    def stop_requested() -> bool:
        steps = run.stepper.steps - first_step
        return len(run.learned) > learned or (within and steps >= _STEPS_BEFORE_STOP)

    run.stop_requested = stop_requested  # type: ignore[method-assign]


def fault_in_resuming(trial: Trial, unbroken: Trainer) -> str | None:
    """Compares the weights, accuracies and predictions of the two runs, bit for bit."""
    if kinds := checkpoint.unloadable_kinds(lifecycle.state_of(unbroken.stepper.objective)):
        return (
            f"`state_dict` holds {', '.join(kinds)}, which a checkpoint cannot load without "
            "running pickled code. Return tensors and plain values, such as a module's state dict."
        )
    resumed, lost = _stopped_and_resumed(trial)
    if _end_alike(resumed, unbroken):
        return None
    if not _end_alike(trial.run(), unbroken):
        return (
            "Even two unbroken runs with the same seed differ. Draw random numbers from torch or "
            "from `self.context.generator`, not from Python or NumPy, and keep no state in the "
            "class or in a global."
        )
    if lost:
        return (
            f"A resumed run starts with other values in {', '.join(lost)}. Return them from "
            "`state_dict`, and take them back in `load_state_dict`."
        )
    return (
        "The resumed run ends otherwise. Look for state that `state_dict` leaves out, such as what "
        "`begin_task` sets on the model, and for a `begin_epoch` that must not run twice."
    )


def _stopped_and_resumed(trial: Trial) -> tuple[Trainer, list[str]]:
    """The run as loaded from its last checkpoint, and the attributes that some resumption lost."""
    runs: list[Trainer] = []
    lost: dict[str, None] = {}

    def compare(experiment: Trainer) -> None:
        if runs:
            saved, loaded = (snapshot(run.strategy) for run in (runs.pop(), experiment))
            lost.update(dict.fromkeys(changed(saved, loaded)))
        runs.append(experiment)

    def compare_and_stop(experiment: Trainer) -> None:
        compare(experiment)
        _stop_soon(experiment)

    with tempfile.TemporaryDirectory() as folder:
        while True:
            with contextlib.suppress(Stopped):
                trial.run(compare_and_stop, Path(folder))
                return trial.run(compare, Path(folder)), list(lost)


def _end_alike(first: Trainer, second: Trainer) -> bool:
    same_bits = all(map(torch.equal, _end(first), _end(second)))
    return same_bits and first.record.accuracy == second.record.accuracy


def _end(run: Trainer) -> list[Tensor]:
    answers = predicted(run.strategy, [task.test for task in run.tasks], 64)
    return [tensor.nan_to_num() for tensor in (*run.stepper.parameters(), *answers)]
