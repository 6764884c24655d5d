"""Reading a sweep file, and its own options: the tuning, where its runs take place, its table."""

import io
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml

from cltrain.errors import InputError, check_known
from cltrain.options.fields import Count, Positive, Size
from cltrain.options.run import ORDER, Seed
from cltrain.options.text import read_text

_MOST_BYTES = 1 << 20
_LISTS = "sweep", "tune", "published"
_NULL, _TEXT = "tag:yaml.org,2002:null", "tag:yaml.org,2002:str"
# Each of these becomes part of a line of the job's script.
Word = Annotated[str, "one word", lambda value: re.fullmatch(r"[^\s'\"`$\\#]+", value)]


@dataclass(frozen=True)
class TuneOptions:
    """The `tune.*` keys."""

    validation: Positive = 0.1
    """The share of the training samples on which the candidates are scored."""
    seeds: tuple[Seed, ...] = (1000,)
    """The seeds of the tuning runs. The test runs must have others."""
    metric: Literal["class-il", "task-il", "accuracy", "average-incremental"] = "class-il"
    """The figure whose highest mean wins."""


@dataclass(frozen=True)
class Launch:
    """The flags --jobs and --launcher."""

    jobs: Count | None = None
    """Runs at a time. If not given: one on this machine, and as many as Slurm allows."""
    launcher: Literal["local", "slurm"] = "local"
    """local runs a sweep on this machine. slurm submits it as a job array."""


@dataclass(frozen=True)
class SlurmOptions:
    """The --slurm.* flags, for each run's job."""

    partition: Word | None = None
    """The partition. If not given: the cluster's default."""
    account: Word | None = None
    """The account to charge."""
    qos: Word | None = None
    """The quality of service."""
    constraint: Word | None = None
    """The features that the node must have."""
    minutes: Annotated[int, "at least 2", lambda value: value >= 2] = 240
    """The time limit. A run that reaches it saves a checkpoint, and is queued again."""
    requeues: Size = 20
    """How often a run may reach the time limit."""
    gpus: Size | None = None
    """GPUs. If not given: one, or none with --device cpu."""
    cpus: Count = 4
    """Cores."""
    memory: Count | None = None
    """Gigabytes of memory. If not given: the cluster's default."""


Metric = Literal[
    "class-il",
    "task-il",
    "accuracy",
    "average-incremental",
    "auc",
    "forgetting",
    "top-5",
    "prequential",
    "worst-case",
    "stability-gap",
    "time",
    "memory",
    "flops",
    "peak-memory",
]


@dataclass(frozen=True)
class Layout:
    """The `table.*` keys of a sweep file, which are also flags of `clkernels report`."""

    columns: tuple[str, ...] = ()
    """The options whose values get columns of their own, beside the data sets and protocols. If
    not given: the buffer's size, where a method has several."""
    metrics: tuple[Metric, ...] = ()
    """The figures in each column. If not given: the accuracies, the time and the memory."""

    def columns_among(self, options: Collection[str]) -> list[str]:
        """The columns' options as their keys are spelled. Each must be one of `options`."""
        keys = [name.lower().lstrip("-").replace("-", "_") for name in self.columns]
        known = sorted(set(options) - {"seed", *ORDER})  # A cell is a mean over these.
        for key in keys:
            check_known("option in table.columns", key, known)
        return keys


def names_from(given: Any) -> dict[str, str]:
    """Checks the names that a user has given to rows and columns."""
    if not isinstance(given, Mapping) or not all(
        isinstance(text, str) for pair in given.items() for text in pair
    ):
        raise InputError("names must hold lines such as `derpp: DER++`")
    return dict(given)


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
    """The options of a YAML or JSON file, with "sweep", "tune" and "published" as lists."""
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise InputError(f"it is larger than the limit of {_MOST_BYTES} bytes")
        text = read_text(file)
        # JSON may have tabs between its values, and YAML may not.
        stream = io.StringIO(text.replace("\t", " ") if file.suffix.lower() == ".json" else text)
        stream.name = file.name  # for YAML's messages
        options = _flattened(yaml.load(stream, _Loader))
        for key in options.keys() & _LISTS:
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
        elif isinstance(value, dict) and name not in (*_LISTS, "names"):
            raise InputError(f"{key} takes a value: write its options as `{key}.name: value`")
        else:
            options[name] = value
    return options
