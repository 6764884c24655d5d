"""Telling a user that a run has learned next to nothing, and what to try."""

import math
from typing import Any

# With fewer steps than this in a task, a network from random weights has hardly moved.
_FEW_STEPS = 100


def advice_if_near_chance(results: dict[str, Any], classes: int, *, pretrained: bool) -> str | None:
    """A message if the final accuracy is within a quarter, or two standard errors, of chance."""
    chance, accuracy = 100 / classes, results["summary"]["accuracy"]
    error = math.sqrt(chance * (100 - chance) / sum(results["test_samples"]))
    if classes < 2 or accuracy > min(max(1.25 * chance, chance + 2 * error), 50 + chance / 2):
        return None
    steps, remedies = results["steps"] // len(results["classes"]), []
    if any(len(names) == 1 for names in results["classes"]):
        remedies.append("lower --tasks, since a task of one class teaches no contrast")
    if results["summary"]["task_il"] > 75 and results["classes"][1:]:
        remedies.append("choose a --method that forgets less, or a larger --buffer-size")
    if 0 < steps < _FEW_STEPS:
        remedies.append(f"raise --epochs, since a task had only {steps} steps")
    if pretrained:
        remedies.append("leave the pretrained weights as they are, with --freeze or --method ncm")
    else:
        remedies.append("try another --lr, or for photos --model facebook/dinov2-small")
    return (
        f"the run ended near chance: {accuracy:.1f}% are right, and guessing gives {chance:.1f}%. "
        f"What to try: {'; '.join(remedies)}"
    )
