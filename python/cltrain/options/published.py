"""The `published` lines of a sweep file: others' figures, to stand beside the sweep's own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from cltrain.errors import InputError

Metric = Literal["class-il", "task-il", "accuracy", "average-incremental", "auc", "forgetting"]
_FIGURE = re.compile(r"(-?\d{1,3}(?:\.\d+)?)(?:\s*(?:±|\+-|\+/-)\s*(\d{1,3}(?:\.\d+)?))?")


@dataclass(frozen=True)
class Published:
    """One figure, in percent, with whatever its source prints after the ±."""

    metric: Metric
    source: str
    mean: float
    spread: float | None = None


class PublishedLine(NamedTuple):
    """Figures, and the options of the settings that they are for."""

    options: dict[str, Any]
    figures: list[Published]


def line_from(given: Mapping[str, Any]) -> PublishedLine:
    """Reads a line such as `{method: er, class-il: 19.8 ± 0.4, source: Table 2}`."""
    options = dict(given)
    source = options.pop("source", None)
    if not (isinstance(source, str) and source.strip()):
        raise InputError("each line of published needs a source, as in `source: Table 2 of ...`")
    figures = []
    for metric in get_args(Metric):
        if (key := metric.replace("-", "_")) in options:
            if not (found := _FIGURE.fullmatch(text := str(options.pop(key)).strip())):
                raise InputError(f"the published {metric} must read as 19.8 ± 0.4, not {text!r}")
            spread = None if found[2] is None else float(found[2])
            figures.append(Published(metric, source, float(found[1]), spread))
    if not figures:
        raise InputError(f"each line of published needs one of {', '.join(get_args(Metric))}")
    return PublishedLine(options, figures)
