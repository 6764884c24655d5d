"""From a config file and flags to a list of runs. It loads no torch."""

import io
import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from cltrain.config import fields
from cltrain.config.options import ORDER, Seed
from cltrain.config.settings import Settings
from cltrain.config.text import read_text
from cltrain.errors import InputError

MOST_RUNS = 10_000
_MOST_BYTES = 1 << 20
_LONGEST_NAME = 120


@dataclass(frozen=True)
class _Seeds:
    seeds: tuple[Seed, ...]


class Planned(NamedTuple):
    """One run of a sweep."""

    name: str
    """The name of its point in the sweep, which all seeds of that point share."""
    folder: Path
    """Its folder, relative to that of the sweep."""
    options: dict[str, Any]
    settings: Settings
    point: dict[str, Any]
    """The options that the sweep varies."""

    @property
    def method(self) -> str:
        return self.settings.config.method

    @property
    def setting(self) -> str:
        """The name of its point without the class order."""
        return name_of({key: value for key, value in self.point.items() if key not in ORDER})


_NULL, _TEXT = "tag:yaml.org,2002:null", "tag:yaml.org,2002:str"


class _Loader(yaml.SafeLoader):
    """Leaves values as text, which each option converts as it does its flag's.

    YAML's own types would make 8 of 010, 1.1 of the class 1.10, and false of the class no.
    """

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        return _TEXT if tag.endswith((":int", ":float", ":bool", ":timestamp", ":value")) else tag

    def construct_scalar(self, node: Any) -> Any:
        """Joins the two escapes with which JSON writes a character such as an emoji."""
        text = super().construct_scalar(node)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Refuses a key that is given twice, where YAML would let the later one win."""
        seen = set()
        for key, value in node.value:
            if (name := _option_name(key.value)) in seen:
                raise InputError(
                    f"{key.value} is given twice, again in line {key.start_mark.line + 1}"
                )
            seen.add(name)
            if name == "class_order" and isinstance(value, yaml.SequenceNode):
                for item in value.value:  # A class may be called null.
                    item.tag = _TEXT if item.tag == _NULL and item.value else item.tag
        return super().construct_mapping(node, deep)


def _option_name(key: object) -> str:
    return str(key).strip().lower().lstrip("-").replace("-", "_").replace(" ", "_")


def read_config(file: Path) -> dict[str, Any]:
    """The options of a YAML or JSON file, with "sweep" and "tune" as lists of grids."""
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise InputError(f"it is larger than the limit of {_MOST_BYTES} bytes")
        text = read_text(file)
        # JSON may have tabs between its values, and YAML may not.
        stream = io.StringIO(text.replace("\t", " ") if file.suffix.lower() == ".json" else text)
        stream.name = file.name  # for YAML's messages
        options = _flattened(yaml.load(stream, _Loader))
        for key in options.keys() & {"sweep", "tune"}:
            grids = options[key] if isinstance(options[key], list) else [options[key]]
            options[key] = [_flattened(grid) for grid in grids]
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    except (yaml.YAMLError, InputError, RecursionError) as error:
        raise InputError(f"{file}: {' '.join(str(error).split())}") from error
    return options


def _flattened(contents: Any) -> dict[str, Any]:
    """The options with dotted keys. A part's options may be nested, as in `results.json`."""
    if not isinstance(contents, dict):
        raise InputError("it must hold lines of the form `option: value`, as must a sweep")
    options: dict[str, Any] = {}
    for key, value in contents.items():
        name = _option_name(key)
        if name == "add_options" and isinstance(value, dict):
            options |= _flattened({f"{part}_options": inner for part, inner in value.items()})
        elif name.endswith("_options") and isinstance(value, dict):
            part = name.removesuffix("_options")
            options |= {f"{part}.{_option_name(inner)}": item for inner, item in value.items()}
        elif isinstance(value, dict) and name not in ("sweep", "tune", "names"):
            raise InputError(f"{key} takes a value: write its options as `{key}.name: value`")
        else:
            options[name] = value
    return options


def plan(
    stored: Mapping[str, Any],
    flags: Mapping[str, Any],
    resolve: Callable[[dict[str, Any]], Settings],
) -> list[Planned] | dict[str, Any]:
    """The runs of a sweep, or the options of a single run if there are no seeds and no sweep.

    A flag wins over the file, also over an option that the file sweeps.
    """
    stored = dict(stored)
    if flags.keys() & {"seed", "seeds"}:
        stored = {key: value for key, value in stored.items() if key not in ("seed", "seeds")}
    options = stored | dict(flags)
    grids, seeds = options.pop("sweep", None), options.pop("seeds", None)
    if grids is None and seeds is None:
        return options
    if seeds is not None and "seed" in options:
        raise InputError("give --seed or --seeds, not both")
    seeds = fields.build(
        _Seeds, {"seeds": options.get("seed", 0) if seeds is None else seeds}
    ).seeds
    if not seeds:
        raise InputError("--seeds needs a list such as 0,1,2")
    axes = [axes_of(grid, flags) for grid in grids or [{}]]
    count = len(seeds) * sum(math.prod(map(len, axis.values())) for axis in axes)
    if count > MOST_RUNS:
        raise InputError(f"the sweep has {count} runs, and the limit is {MOST_RUNS}")
    points: dict[str, tuple[str, dict[str, Any]]] = {}
    for axis in axes:
        for values in itertools.product(*axis.values()):
            point = dict(zip(axis, values, strict=True))
            name = name_of(point)
            try:
                points.setdefault(repr(resolve(options | point)), (name, point))
            except InputError as error:
                raise InputError(f"at {name}: {error}" if name else str(error)) from error
    folders = folder_names([name for name, _ in points.values()])
    return [
        Planned(name, Path(folder, f"seed-{seed}"), given, resolve(given), point)
        for seed in dict.fromkeys(seeds)
        for folder, (name, point) in zip(folders, points.values(), strict=True)
        for given in [options | point | {"seed": seed}]
    ]


def axes_of(grid: Mapping[str, Any], flags: Collection[str]) -> dict[str, list[Any]]:
    """The values of each of a grid's options that no flag has fixed."""
    axes = {key: given if isinstance(given, list) else [given] for key, given in grid.items()}
    for key, values in axes.items():
        if key in ("seed", "seeds"):
            raise InputError("a sweep's seeds go beside it, as `seeds: [0, 1, 2]`")
        if not values:
            raise InputError(f"the sweep has no values for {key}")
    return {key: values for key, values in axes.items() if key not in flags}


def name_of(point: Mapping[str, Any]) -> str:
    """A point's options as text, as in lr=0.1,buffer_size=200."""
    return ",".join(f"{key}={_shown(value)}" for key, value in point.items())


def _shown(value: Any) -> str:
    """A value in a point's name. Switches and decimals have one spelling, as in True and 0.001."""
    if isinstance(value, list):
        return "+".join(map(_shown, value))
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, str(value), (True, False))
    return str(yaml.safe_load(str(value)) if tag.endswith((":float", ":bool")) else value)


def folder_names(names: list[str]) -> list[str]:
    """A folder name for each point, valid on any file system and distinct if case is ignored."""
    folders: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^\w.,=+-]", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
        numbered = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        folder = next(candidate for candidate in numbered if candidate.lower() not in folders)
        folders[folder.lower()] = folder
    return list(folders.values())
