"""A run's settings, once every option has its value and its type."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cltrain.errors import check_known
from cltrain.options import importing
from cltrain.options.presets import PRESETS
from cltrain.options.run import Config, NaturalOptions, RefreshOptions


@dataclass(frozen=True)
class Settings:
    """All of a run's options, and the classes that they name. `resolving.resolve` makes it."""

    config: Config
    method: Any
    """The method's options."""
    added: dict[str, Any]
    """Each plug-in's options, by the word before the dot in its flags."""
    refresh: RefreshOptions | None
    natural: NaturalOptions | None
    strategy: Any
    """The method's class."""
    plugins: dict[str, Any]
    """Each plug-in's class, under the keys of `added`."""
    terms: Sequence[Any] = ()
    """The terms of the method unified."""
    described: Any = None
    """The `Description` of a model from timm, the hub or a folder, once it has been read."""
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The file of each class that was given by its path, under the class's `module:Name`."""

    def groups(self) -> dict[str, Any]:
        """The options behind each word before a dot. Those of a part that is off are None."""
        return {
            "method": self.method,
            "refresh": self.refresh,
            "natural": self.natural,
        } | self.added

    def as_dict(self) -> dict[str, Any]:
        """The options as keywords of `cltrain.run`."""
        return dataclasses.asdict(self.config) | {
            "method_options": dataclasses.asdict(self.method),
            "add_options": {name: dataclasses.asdict(part) for name, part in self.added.items()},
            "refresh_options": dataclasses.asdict(self.refresh) if self.refresh else {},
            "natural_options": dataclasses.asdict(self.natural) if self.natural else {},
        }

    def flat(self) -> dict[str, Any]:
        """The options under dotted keys, as `resolve` takes them."""
        return flattened(self.as_dict())


def flattened(nested: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `Settings.as_dict` under dotted keys, such as "method.alpha"."""
    flat = {key: value for key, value in nested.items() if not key.endswith("_options")}
    groups = {key.removesuffix("_options"): nested[key] for key in nested if key not in flat}
    groups |= groups.pop("add", {})
    for group, options in groups.items():
        flat |= {f"{group}.{name}": value for name, value in options.items()}
    return flat


def differing(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The keys of `now` that had another value, or none. JSON's list equals a tuple."""

    def plain(value: Any) -> Any:
        return list(value) if isinstance(value, tuple) else value

    return [key for key in now if key not in earlier or plain(earlier[key]) != plain(now[key])]


def with_preset(given: Mapping[str, Any]) -> dict[str, Any]:
    """The given options over those of their preset. Its `method.*` ones are for its own method."""
    if (name := given.get("preset")) is None:
        return dict(given)
    check_known("preset", name, PRESETS)
    preset, method = PRESETS[name], given.get("method", PRESETS[name]["method"])
    if isinstance(method, str) and ":" in method:
        method = importing.find(method.strip(), "the method", "")[1]
    if isinstance(method, type):
        method = vars(method).get("name")
    same = str(method).strip().lower() == preset["method"]
    return {k: v for k, v in preset.items() if same or not k.startswith("method.")} | dict(given)
