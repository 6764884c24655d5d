"""The settings of a new run, whose defaults follow its data."""

from collections.abc import Mapping, Sequence
from typing import Any

from cltrain.options import defaults
from cltrain.options.settings import Settings, with_preset
from cltrain.strategy import resolving


def resolve(given: Mapping[str, Any], terms: Sequence[Any] = (), data: Any = None) -> Settings:
    """As `resolving.resolve`, with a model that suits the data. `data` may come from Python."""
    if with_preset(given).keys() & {"model", "weights"}:
        return resolving.resolve(given, terms)
    from cltrain.data.read import sources

    plain = resolving.resolve(given, terms)
    chosen = defaults.for_data(sources.kind_of(plain.config, data), given, plain.strategy)
    return resolving.resolve(chosen | dict(given), terms) if chosen else plain
