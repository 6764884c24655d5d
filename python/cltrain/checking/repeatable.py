"""Whether a step's loss and gradient come out the same twice, as refresh learning needs."""

import torch
from torch import Tensor

from cltrain.checking import attributes
from cltrain.checking.trial import Finding, Trial
from cltrain.engine.experiment import Experiment
from cltrain.engine.objective import Loss
from cltrain.engine.stepper import Stepper
from cltrain.strategy.step import Step


def check(trial: Trial) -> Finding:
    """Differentiates every step of a run twice more, at the same weights."""
    faults: list[str] = []

    def probe(experiment: Experiment) -> None:
        stepper, descend = experiment.stepper, experiment.stepper.descend

        def repeated(step: Step) -> Loss:
            if not faults and (fault := _fault(stepper, step)):
                faults.append(f"In task {stepper.strategy.tasks_done + 1}, {fault}")
            return descend(step)

        vars(stepper)["descend"] = repeated

    trial.run(probe)
    return Finding("Is the loss repeatable?", next(iter(faults), None))


def _fault(stepper: Stepper, step: Step) -> str | None:
    strategy = stepper.strategy
    modes = {module: module.training for module in strategy.model.modules()}
    strategy.model.eval()  # The model's own dropout and running statistics are not in question.
    before = attributes.snapshot(strategy)
    _loss_and_gradients(stepper, step)
    # A value that the first pass only notes for `record` is the same after each later pass.
    settled, first = attributes.snapshot(strategy), _loss_and_gradients(stepper, step)
    after, second = attributes.snapshot(strategy), _loss_and_gradients(stepper, step)
    for module, training in modes.items():
        module.training = training
    if names := attributes.changed(settled, after):
        return (
            f"each pass of the loss changes {', '.join(names)}, and refresh learning makes several "
            "passes in a step. Change state in `prepare` or `record`, which run once."
        )
    if len(first) != len(second) or not all(map(torch.equal, first, second)):
        names = attributes.changed(before, after)
        hint = f" The passes also set {', '.join(names)}." if names else ""
        return (
            "two passes over the same step gave different losses or gradients. Draw random numbers "
            f"in `prepare`, which runs once in a step, and hand them on as `batch.noise`.{hint}"
        )
    return None


def _loss_and_gradients(stepper: Stepper, step: Step) -> list[Tensor]:
    loss = stepper.backward(step).total.detach()
    gradients = [param.grad for param in stepper.parameters() if param.grad is not None]
    return [tensor.to_dense().nan_to_num() for tensor in (loss, *gradients)]
