"""Whether a folder holds the run that a sweep asks for: the same options, data and code.

A folder has one sweep, which may grow by seeds and settings, and have many processes.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import json
import shutil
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
from cltrain.options.run import BUILT_IN_MODELS, INCIDENTAL, Config, ModelOptions
from cltrain.options.settings import Settings, differing, flattened
from cltrain.progress import display
from cltrain.store import checkpoint, results, upgrade
from cltrain.store.folder import RESULTS, FolderBusy, FolderLock, checkpoint_in, write_whole
from cltrain.sweep.study import TUNING

# Beside a sweep's results: the options as they were asked for, before the data resolved the rest.
REQUEST = "request.json"
# While a sweep runs, a hidden and locked folder holds this file.
_CLAIM = "requests.json"
_NO_OPTIONS = "weight_files", "code", "start"
_MAY_DIFFER = INCIDENTAL - {"dataset", "preset"}
_REMEDY = "choose another --out, or --overwrite"
_LIBRARIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]

Specification = dict[str, Any]
"""The contents of `request.json`: a run's options, and digests of its weights and its code."""


def request_of(settings: Settings, start: str) -> Specification:
    """What a run is asked for. `start` tells one start of a sweep from another."""
    made_of = {"weight_files": _weight_files(settings.config), "code": digests(settings, start)}
    return json.loads(json.dumps(settings.as_dict() | made_of | {"start": start}))


def note_request(request: Specification, folder: Path) -> None:
    """Records the request in the run's folder."""
    write_whole(folder / REQUEST, lambda stream: stream.write(json.dumps(request).encode()))


def request_in(folder: Path) -> Specification | None:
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

    def ended(
        self, settings: Settings, request: Specification, folder: Path
    ) -> dict[str, Any] | None:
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
            return outcome["checksums"].items() <= sums.items() and had <= names

        if matches(None):
            return True
        if not checkpoint_in(folder):
            return False
        # The run may have read the same file into another form, which its checkpoint holds.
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
        place = config.dataset, config.data_dir, config.label_column, config.text_column
        key = place, config.model, config.image_size, form
        if key not in self._data:
            models.check_name(config.model)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", Notice)  # The runs give these themselves.
                dataset = sources.load(config, None, like, models.needs(config, None))
            self._data[key] = dataset.checksums(), set(dataset.class_names)
        return self._data[key]


def _check_request(wanted: Specification, folder: Path) -> None:
    if (earlier := request_in(folder)) is None:
        raise InputError(f"{folder} holds results that no sweep left there: {_REMEDY}")
    if what := difference(earlier, wanted):
        raise InputError(f"{folder} holds results {what}: {_REMEDY}")


def difference(earlier: Specification, wanted: Specification, *ignored: str) -> str | None:
    """The first thing that sets the earlier request apart, as words that follow "results"."""
    earlier, now = upgrade.request(earlier, wanted), flattened(wanted)
    had = upgrade.options(flattened(earlier), now)
    if keys := set(differing(had, now)) - _MAY_DIFFER - {*_NO_OPTIONS, *ignored}:
        key = min(keys, key=lambda key: ("." in key, key))  # Another method has other options.
        return f"for {key} {had.get(key)}, not {now[key]}"
    if earlier["weight_files"] != wanted["weight_files"]:
        return "from before the model's weights have changed"
    before, code = earlier["code"], wanted["code"]
    if edited := sorted({*differing(before, code), *differing(code, before)}):
        return f"from before the code of {', '.join(edited)} was edited"
    return None


@contextlib.contextmanager
def claimed(
    root: Path, runs: Mapping[Path, Specification], *, overwrite: bool, are_trials: bool
) -> Iterator[None]:
    """Refuses a folder that holds the runs of another sweep, or in which one is at work."""
    if not runs or display.is_follower():
        yield
        return
    wanted = {_setting(root, folder): request for folder, request in runs.items()}
    stem = f".{'tuning' if are_trials else 'sweep'}-"
    own = root / f"{stem}{next(iter(runs.values()))['start']}"
    with contextlib.ExitStack() as stack:
        # Finished results may lie in a folder that cannot be written to.
        with contextlib.suppress(InputError, OSError):
            stack.callback(shutil.rmtree, own, ignore_errors=True)
            stack.enter_context(FolderLock(own)).take()
            write_whole(own / _CLAIM, lambda file: file.write(json.dumps(wanted).encode()))
        # Each sweep claims before it looks, so of two that start together at least one stops.
        for claim in root.glob(f"{stem}*/{_CLAIM}"):
            if claim.parent != own:
                _check_sweep(root, wanted, _at_work(claim), needs_overlap=not are_trials)
        places = [f"{TUNING}/**"] if are_trials else ["seed-*", "*/seed-*"]
        stored = [
            (file.parent, request)
            for place in places
            for file in sorted(root.glob(f"{place}/{REQUEST}"))
            if (request := request_in(file.parent)) is not None
            and not (overwrite and file.parent in runs)
        ]
        # `Reuse` compares the sweep's own folders, and has more to say about them.
        others = [(_setting(root, f), request) for f, request in stored if f not in runs]
        _check_sweep(
            root, wanted, others, needs_overlap=not are_trials and len(others) == len(stored)
        )
        yield


def _setting(root: Path, folder: Path) -> str:
    return folder.parent.relative_to(root).as_posix()


def _at_work(claim: Path) -> list[tuple[str, Specification]]:
    """The requests of a sweep that is running. The claim of one that was killed is removed."""
    with contextlib.suppress(InputError, OSError), FolderLock(claim.parent) as lock:
        try:
            lock.take()
        except FolderBusy:
            return list(json.loads(claim.read_bytes()).items())
        shutil.rmtree(claim.parent)
    return []


def _check_sweep(
    root: Path,
    wanted: dict[str, Specification],
    others: list[tuple[str, Specification]],
    *,
    needs_overlap: bool,
) -> None:
    def refuse(cause: str) -> InputError:
        return InputError(f"{root} holds another sweep: {cause}. Choose another --out")

    for setting, request in others:
        if setting in wanted and (what := difference(request, wanted[setting], "seed")):
            raise refuse(f"{root / setting} has runs {what}")
    shared = (
        not difference(request, own, "seed") for _, request in others for own in wanted.values()
    )
    if needs_overlap and others and not any(shared):
        raise refuse(f"none of its settings, such as {others[0][0]}, is among those asked for")


def _weight_files(config: ModelOptions) -> Mapping[str, str]:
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
