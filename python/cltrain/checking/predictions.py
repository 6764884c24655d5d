"""Whether a sample's prediction depends on the other samples of its batch."""

import torch
from torch import Tensor

from cltrain.checking.trial import Finding
from cltrain.data.samples import Samples
from cltrain.engine.experiment import Experiment
from cltrain.strategy.base import Strategy, predictions
from cltrain.strategy.component import overridden_outside


def check(experiment: Experiment) -> Finding:
    """Predicts each test sample alone, beside its own task's samples, and beside all."""
    strategy, tests = experiment.strategy, [task.test for task in experiment.tasks]
    every, fault = Samples.joined(tests), None
    classes, scores = predicted(strategy, [every], 1)
    for company, parts in (("its own task's samples", tests), ("all samples", [every[:]])):
        other_classes, other_scores = predicted(strategy, parts, len(every))
        flipped = int((classes != other_classes).sum())
        rounding = 1e-3 * float(scores.nan_to_num(0, 0, 0).abs().max())
        if flipped or not torch.allclose(scores, other_scores, 0, rounding, equal_nan=True):
            fault = (
                f"A sample gets other scores alone than in a batch of {company}, and {flipped} of "
                f"{len(every)} get another class. Test batches hold one task each, so this leaks "
                "the task's identity. In `forward`, `scores` and `predict`, use nothing that is "
                "computed over the batch."
            )
            break
    return Finding("Is each prediction independent of its batch?", fault)


@torch.no_grad()
def predicted(strategy: Strategy, parts: list[Samples], batch_size: int) -> tuple[Tensor, Tensor]:
    """Each sample's class among all classes, and the scores behind it."""
    classes, scores, has_scores = [], [], overridden_outside(strategy, "scores")
    for samples in parts:
        for outputs in strategy.outputs(samples, batch_size):
            classes.append(predictions(strategy, outputs, [range(strategy.past_classes)])[0])
            scores.append(strategy.scores(outputs) if has_scores else outputs.logits)
    return torch.cat(classes), torch.cat(scores)
