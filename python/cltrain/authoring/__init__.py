"""`clkernels check --method`: small runs that show an author what is wrong with a method."""

import traceback
from collections.abc import Callable
from typing import NamedTuple

from cltrain.authoring import capturable, consistency
from cltrain.authoring.trial import LIBRARIES, Trial
from cltrain.errors import InputError, RunError
from cltrain.training import lifecycle


class Finding(NamedTuple):
    """The answer to one question about a method."""

    question: str
    fault: str | None
    """What is wrong and how to mend it, or None if the answer is yes."""
    fails: bool = True
    """Whether a fault makes the method's results wrong, and not only slower."""
    advice: str = ""


def findings(trial: Trial) -> list[Finding]:
    """The answers to all questions. Bad options and refused classes raise their own errors."""
    try:
        unbroken = trial.run()
    except (InputError, RunError):
        raise
    except Exception as error:
        return [Finding("Does a small run finish?", _described(error))]
    questions: dict[str, Callable[[], str | None]] = {
        "Is the loss repeatable?": lambda: consistency.fault_in_repeating(trial),
        "Does a resumed run equal an unbroken one?": lambda: consistency.fault_in_resuming(
            trial, unbroken
        ),
        "Is each prediction independent of its batch?": lambda: consistency.fault_in_predictions(
            unbroken
        ),
        "Can the step be captured as a CUDA graph?": lambda: capturable.fault_in_capturing(trial),
    }
    *found, graph = (Finding(question, _answer(check)) for question, check in questions.items())
    if lifecycle.capture_blocker(unbroken.stepper.objective) is None:
        return [*found, graph]
    if graph.fault is None:
        return [*found, graph._replace(advice="To allow that, set `capture_blocker = None` in it.")]
    eager = "On a GPU it runs eagerly, which is only slower."
    return [*found, graph._replace(fails=False, advice=eager)]


def _answer(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except Exception as error:
        return _described(error)


def _described(error: Exception) -> str:
    """The error, with the innermost line of the author's own code that led to it."""
    if isinstance(error, InputError | RunError):
        return f"It fails, because {error}."
    places = [
        f"In {frame.f_code.co_filename}, line {line}, it"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARIES
    ]
    return f"{places[-1] if places else 'It'} raises {type(error).__name__}: {error}"
