"""What the report says about tuning: what was chosen, from what, and on which samples."""

from collections.abc import Sequence

from cltrain.report.runs import Comparison, flat_options
from cltrain.report.tables import Table
from cltrain.store.results import Estimate

_OF_TUNING = "lr", "backbone_lr", "weight_decay", "momentum"


def table(comparisons: Sequence[Comparison]) -> Table | None:
    """A row for each candidate of each tuned setting, or None if no setting was tuned."""
    runs = (run for part in comparisons for g in part.groups for run in g.by_seed.values())
    rows: list[list[str | Estimate]] = []
    for choice in dict.fromkeys(run.note.choice for run in runs if run.note.choice):
        seeds = ", ".join(map(str, choice.seeds))
        how = f"{choice.metric} on {100 * choice.validation:g}% held out, seeds {seeds}"
        scores = dict(zip(choice.candidates, choice.scores, strict=True))
        for name in (*choice.candidates, *choice.diverged):
            verdict = "chosen" if name == choice.chosen else "diverged" * (name not in scores)
            rows.append([choice.setting, name, how, verdict, Estimate(scores.get(name), None)])
    note = (
        "Each candidate was scored on held-out training samples. Only the chosen one was then "
        "trained on all of them, with other seeds, and scored on the test set."
    )
    head = ["Setting", "Candidate", "Scored by", "Outcome", "Validation score"]
    return Table("tuning", note, head, rows) if rows else None


def warning(comparisons: Sequence[Comparison]) -> str | None:
    """A caution, if test scores stand side by side that differ only in a hyperparameter."""
    found: dict[str, None] = {}
    for part in comparisons:
        alike: dict[str, list[str]] = {}
        for group in (g for g in part.groups if g.outcomes[0]["scored_on"] == "test"):
            options = flat_options(group.outcomes[0])
            tunable = {
                key: options.pop(key)
                for key, value in list(options.items())
                if key in _OF_TUNING or ("." in key and isinstance(value, float))
            }
            values = alike.setdefault(repr(sorted(options.items())), [])
            values.append(repr(sorted(tunable.items())))
            if len(set(values)) > 1:
                found[options["method"]] = None
    if not found:
        return None
    return (
        f"Several hyperparameters of {', '.join(found)} were scored on the test set, so the best "
        "of those scores is too high. To choose among them, give the sweep file a tune grid."
    )
