"""The non-convex bounds on the two gaps, for the runs that meet their assumptions."""

import statistics
from dataclasses import dataclass
from typing import Any

from cltrain.options import fields
from cltrain.options.fields import Positive, Weight
from cltrain.options.run import TrainingOptions

# The bounds take a pass over all steps for each task.
_MOST_WORK = 10**7


@dataclass(frozen=True)
class Constants:
    """What the bounds assume of the loss. No run can measure these, so the user gives them."""

    lipschitz: Weight = 1.0
    smoothness: Weight = 1.0
    loss_bound: Positive = 1.0


def of_run(outcome: dict[str, Any], constants: Constants) -> tuple[float, float] | None:
    """The bounds on IGG and on CGG, averaged over all tasks but the last. None unless it is SGD."""
    given, samples = outcome["config"], outcome["train_samples"] or []
    extras = "add", "momentum", "weight_decay", "first_weight_decay", "backbone_lr", "clip_norm"
    kind = [given[key] for key in ("method", "optimizer", "refresh")]
    if kind != ["finetune", "sgd", "none"] or any(map(given.get, extras)) or not samples[1:]:
        return None
    # These load torch, which no other part of a report needs.
    from clkernels.analysis import nonconvex_gap_bound
    from cltrain.training.optimizers import Schedule

    config = fields.build(TrainingOptions, {key: given[key] for key in vars(TrainingOptions())})
    if "continues" in outcome or config.steps_per_batch > 1 or max(samples) > _MOST_WORK:
        return None
    schedules = [Schedule(config, int(count), first=not n) for n, count in enumerate(samples)]
    if len(samples) * sum(schedule.steps for schedule in schedules) > _MOST_WORK:
        return None
    rates: list[float] = []
    ends = []
    for schedule in schedules:
        rates += [schedule.rate(step, len(rates) + step) for step in range(schedule.steps)]
        ends.append(len(rates))
    options = vars(constants) | {"batch_size": config.batch_size * config.accumulate}
    intra, cross = (
        statistics.fmean(
            nonconvex_gap_bound(
                rates[start:end], count, later_rates=rates[end:] if later else (), **options
            )
            for start, end, count in zip([0, *ends], ends[:-1], samples, strict=False)
        )
        for later in (False, True)
    )
    return intra, cross
