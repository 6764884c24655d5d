"""Whether a folder holds the run that a sweep asks for: the same options, data and code."""

import ast
import functools
import hashlib
import importlib.util
import inspect
import json
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from cltrain import models
from cltrain.data.convert.sample_format import SampleFormat
from cltrain.data.read import sources
from cltrain.errors import InputError, Notice
from cltrain.models import users
from cltrain.options.run import BUILT_IN_MODELS, INCIDENTAL, Config
from cltrain.options.settings import Settings
from cltrain.store import checkpoint, results
from cltrain.store.folder import RESULTS, checkpoint_in, write_whole

# Beside a sweep's results: the options as they were asked for, before the data resolved the rest.
REQUEST = "request.json"
_NO_OPTIONS = "weight_files", "code", "start"
_DEFAULTS = json.loads(json.dumps(vars(Config())))
_MAY_DIFFER = INCIDENTAL - {"dataset", "preset"}
_REMEDY = "choose another --out, or --overwrite"

Request = dict[str, Any]


def request_of(settings: Settings, start: str) -> Request:
    """What a run is asked for. `start` tells one start of a sweep from another."""
    sources = {
        "weight_files": _weight_files(settings.config),
        "code": digests(settings, start),
    }
    return json.loads(json.dumps(settings.as_dict() | sources | {"start": start}))


def note_request(request: Request, folder: Path) -> None:
    """Records the request in the run's folder."""
    write_whole(folder / REQUEST, lambda stream: stream.write(json.dumps(request).encode()))


def request_in(folder: Path) -> Request | None:
    """The request that a sweep has left in a run's folder, if any."""
    try:
        return dict(json.loads((folder / REQUEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def began_in(folder: Path, start: str) -> bool:
    """Whether the folder's run began in this start of the sweep, as one that was requeued did."""
    return (request_in(folder) or {}).get("start") == start


class Reuse:
    """Finds the results that a sweep may take. It reads each data set once."""

    def __init__(self) -> None:
        self._data: dict[tuple[Any, ...], tuple[dict[str, str], set[str]]] = {}

    def ended(self, settings: Settings, request: Request, folder: Path) -> dict[str, Any] | None:
        """The run's results, if it has ended. Those of another run are never taken for its own."""
        if not ((folder / RESULTS).exists() or checkpoint_in(folder)):
            return None
        _check_request(request, folder)
        if not (folder / RESULTS).exists():
            return None  # Resuming checks the data.
        outcome = results.read(folder / RESULTS)
        if not self._is_of_this_data(outcome, settings.config, folder):
            raise InputError(
                f"the data of {settings.config.dataset} has changed since the run in {folder}: "
                f"{_REMEDY}"
            )
        return None if outcome["status"] == "unfinished" else outcome

    def check_data(self, config: Config) -> None:
        """Reads the data, so that bad data stops a sweep at once and a download happens once."""
        self._summary(config, None)

    def _is_of_this_data(self, outcome: dict[str, Any], config: Config, folder: Path) -> bool:
        def matches(like: SampleFormat | None) -> bool:
            sums, names = self._summary(config, like)
            had = {name for task in outcome["classes"] for name in task}
            return (outcome.get("checksums") or {}).items() <= sums.items() and had <= names

        if matches(None):
            return True
        if not checkpoint_in(folder):
            return False
        # An earlier release may have read the same file into another form.
        stored = checkpoint.read(folder)
        try:
            return matches(
                SampleFormat.restored(stored["learner"]["example"], stored["stages"][-1])
            )
        except InputError:
            return False

    def _summary(
        self, config: Config, like: SampleFormat | None
    ) -> tuple[dict[str, str], set[str]]:
        """The checksums and the class names of the data as it is now."""
        form = like and (like.example.shape, like.example.dtype, repr(like.stored()))
        key = (
            config.dataset,
            config.data_dir,
            config.label_column,
            config.model,
            config.image_size,
            form,
        )
        if key not in self._data:
            models.check_name(config.model)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", Notice)  # The runs give these themselves.
                dataset = sources.load(config, None, like, models.needs(config, None))
            self._data[key] = dataset.checksums(), set(dataset.class_names)
        return self._data[key]


def _check_request(wanted: Request, folder: Path) -> None:
    if (earlier := request_in(folder)) is None:
        raise InputError(f"{folder} holds results that no sweep left there: {_REMEDY}")
    if what := difference(earlier, wanted):
        raise InputError(f"{folder} holds results {what}: {_REMEDY}")


def difference(earlier: Request, wanted: Request, *ignored: str) -> str | None:
    """The first thing that sets the earlier request apart, as words that follow "results"."""
    earlier = _DEFAULTS | earlier  # A later option had its default.
    for key in sorted(earlier.keys() & wanted.keys() - _MAY_DIFFER - {*_NO_OPTIONS, *ignored}):
        if _differ(earlier[key], wanted[key]):
            return f"for {key} {earlier[key]}, not {wanted[key]}"
    if earlier.get("weight_files", wanted["weight_files"]) != wanted["weight_files"]:
        return "from before the model's weights have changed"
    before, now = earlier.get("code", wanted["code"]), wanted["code"]
    if edited := sorted(name for name in before | now if before.get(name) != now.get(name)):
        return f"from before the code of {', '.join(edited)} was edited"
    return None


def _differ(earlier: Any, wanted: Any) -> bool:
    """An option that came after the earlier run counts as the same while it is off."""
    if not (isinstance(earlier, dict) and isinstance(wanted, dict)):
        return bool(earlier != wanted)
    changed = (_differ(earlier[k], v) if k in earlier else bool(v) for k, v in wanted.items())
    return any(changed) or not earlier.keys() <= wanted.keys()


def _weight_files(config: Config) -> Mapping[str, str]:
    """A digest of each local file that the first weights may come from."""
    files = []
    if config.weights not in ("pretrained", "random"):
        files = [Path(config.weights).expanduser()]
    elif config.weights == "pretrained" and config.model not in BUILT_IN_MODELS:
        found = Path(config.model).expanduser().glob("*")
        files = [file for file in found if file.suffix in (".safetensors", ".bin", ".pt", ".pth")]
    return {
        file.name: _digest(file.absolute(), file.stat().st_ctime_ns, file.stat().st_size)
        for file in files
        if file.is_file()
    }


@functools.cache
def _digest(file: Path, *_version: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


_LIBRARIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]


def digests(settings: Settings, start: str) -> dict[str, str]:
    """By module: those of the method, the plug-ins and the model, and their own local imports.

    A process reads each file once for each `start` of a sweep, since it also imports it only once.
    """
    parts = [settings.strategy, *settings.plugins.values()]
    if users.is_factory(settings.config.model):
        parts.append(users.find_factory(settings.config.model))
    waiting = [getattr(part, "__module__", "") for part in parts]
    found: dict[str, str] = {}
    while waiting:
        name = waiting.pop()
        if name in found or name.partition(".")[0] in ("cltrain", "clkernels"):
            continue
        if (file := _source_of(module := sys.modules.get(name))) and module:
            found[name] = _code_digest(file, start)
            waiting += _local_imports(module)
    return found


def _source_of(module: ModuleType | None) -> Path | None:
    file = Path(getattr(module, "__file__", None) or "")
    return file if file.suffix == ".py" and file.is_file() else None


def _local_imports(module: ModuleType) -> Iterator[str]:
    for name in _imported_names(Path(inspect.getfile(module)), module.__package__ or ""):
        file = _source_of(sys.modules.get(name))
        if file and not any(map(file.is_relative_to, _LIBRARIES)):
            yield name


@functools.cache
def _imported_names(file: Path, package: str) -> list[str]:
    names = []
    for node in ast.parse(file.read_bytes()).body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names


@functools.cache
def _code_digest(file: Path, _start: str) -> str:
    """Comments and layout do not count."""
    return hashlib.sha256(ast.unparse(ast.parse(file.read_bytes())).encode()).hexdigest()
