"""What a user has changed in a finished run's data: names, labels, and samples that are gone."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from cltrain.data.continuing import stages
from cltrain.data.continuing.stages import NothingNew, Stage, extended, found_again, labels_of
from cltrain.data.dataset import Dataset, keys_of, plain_spelling
from cltrain.data.read import sources
from cltrain.data.split import history, selection
from cltrain.data.split.history import Ledger
from cltrain.data.split.selection import Chooser
from cltrain.data.tasks import Task
from cltrain.errors import InputError, Notice, notify
from cltrain.options.run import DataOptions

# A folder with less than this share of its old samples has been filled anew, and not corrected.
_STILL_THERE = 0.25
_UNKNOWN = -1

Labels = Mapping[int, set[int]]
"""For the fingerprint of each trained sample, its labels."""


@dataclass(eq=False)
class DataAtHand:
    """A data set as it is now, and the earlier stages whose samples it stands for."""

    options: DataOptions
    dataset: Dataset
    holds: list[int] = dataclasses.field(default_factory=list)
    has_changed: bool = True

    @functools.cached_property
    def places(self) -> dict[int, list[tuple[int, int]]]:
        """For each fingerprint, the parts (0 for training) and the rows that have it."""
        found = collections.defaultdict(list)
        for side, part in enumerate((self.dataset.train, self.dataset.test)):
            for row, sample in enumerate(part.fingerprints().tolist()):
                found[sample].append((side, row))
        return dict(found)

    @functools.cached_property
    def _numbers(self) -> list[list[int]]:
        return [part.labels.tolist() for part in (self.dataset.train, self.dataset.test)]

    def classes_of(self, sample: int) -> set[str]:
        """The names under which it has the sample."""
        names, places = self.dataset.class_names, self.places.get(sample, ())
        return {names[self._numbers[side][row]] for side, row in places}

    def name_of(self, sample: int) -> str:
        """What the user calls the sample."""
        side, row = self.places[sample][0]
        name = self.dataset.name_of((self.dataset.train, self.dataset.test)[side], row)
        return name if self.dataset.paths else f"{name} of {self.options.dataset}"

    def rename(self, names: Mapping[str, str]) -> None:
        """Gives its classes other names than they have now."""
        self.dataset = self.dataset.with_names(_composed(self.dataset.renamed, names))


@dataclass
class Review:
    """The result of comparing what a run has trained on with the data as it is now."""

    stages: list[Stage]
    """The earlier stages, under the new names and with the data's present checksums."""
    names: list[str]
    """The run's classes, under their new names."""
    sources: list[DataAtHand]
    """The data that is at hand. The last is the one that the run has been given."""
    renames: bool = False
    relabelled: dict[int, str] = dataclasses.field(default_factory=dict)
    """For each trained sample that is in another class now, a line that says so."""
    removed: set[int] = dataclasses.field(default_factory=set)

    @property
    def changes(self) -> str:
        """In words, what the run would have to unlearn. It is empty if there is nothing."""
        lines = list(self.relabelled.values())
        shown = "; ".join(lines if len(lines) <= 3 else [*lines[:3], "and more"])
        found = [f"{len(lines)} have another label now ({shown})"] if lines else []
        found += [f"{len(self.removed)} have been removed"] if self.removed else []
        return f"of the samples that the run has trained on, {' and '.join(found)}" if found else ""


def review(
    earlier: list[Stage], names: list[str], dataset: Dataset, options: DataOptions
) -> Review:
    """Compares the run with `dataset`, and with its earlier data sets where they still lie."""
    if image := dataset.loses_colour():
        raise InputError(
            f"{image} is in colour, but the run has learned from grey images and would lose the "
            "colours: start a new run on all of the images, or make the new ones grey"
        )
    given, history = DataAtHand(options, dataset), earlier[-1].get("after")
    labels = collections.defaultdict(set)
    if history and "labelled" in history:
        for sample, label in history["labelled"].tolist():
            labels[sample].add(label)
    found = _sources(earlier, given, labels, options)
    changed = [source for source in found if source.has_changed]
    renames: dict[str, str] = {}
    own_renames = {source: _renames(source, earlier, names, labels) for source in changed}
    for own in own_renames.values():
        renames |= own
    names = [renames.get(name, name) for name in names]
    for source in found:
        own = own_renames.get(source, {})
        source.rename(_adopted(renames, own))
        source.rename(_by_spelling(source.dataset.class_names, names))
    for old, new in renames.items():
        notify(f"the run's class {old} is now called {new}")
    renamed = [
        stage | {"renamed": _composed(stage.get("renamed", {}), renames)} for stage in earlier
    ]
    result = Review(renamed, names, found, bool(renames))
    for source in changed:
        _compare(result, source, labels or _by_order(source, earlier, names))
    for source in changed:
        result.removed -= source.places.keys()
    if result.changes:
        return result
    for source in changed[:-1]:
        chooser = Chooser(Ledger(records=False).begin(source.dataset, history))
        for index in source.holds:
            result.stages[index] = found_again(
                renamed[index], keys_of(names), chooser, source.options, history
            )
    return result


def _trained(stage: Stage) -> list[list[int]]:
    """The fingerprints of each task's training samples."""
    return [train.tolist() for train, _ in stage.get("members", ())]


def _sources(
    earlier: list[Stage], given: DataAtHand, labels: Labels, options: DataOptions
) -> list[DataAtHand]:
    """Finds where each stage's samples are now: in the given data, where they were, or nowhere."""
    here, others = stages.stored_options(options)["dataset"], {}
    for index, stage in enumerate(earlier):
        place, source = stage["options"]["dataset"], given
        if not _stands_for(given, stage, labels, in_place=place == here != stages.FROM_PYTHON):
            if place in (here, stages.FROM_PYTHON):
                continue
            if place not in others:
                others[place] = _read(stage, options, given.dataset)
            if (other := others[place]) is None:
                continue
            source = other
            if source.dataset.changed_parts(stage["checksums"]):
                if not _stands_for(source, stage, labels, in_place=True):
                    continue
                source.has_changed = True
        source.holds.append(index)
        source.dataset = source.dataset.with_names(stage.get("renamed", {}))
    return [source for source in others.values() if source and source.holds] + [given]


def _read(stage: Stage, options: DataOptions, like: Dataset) -> DataAtHand | None:
    options = stages.options_of(stage, options)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Notice)  # `stages.load` gives them.
            return DataAtHand(options, sources.load(options, None, like.format), has_changed=False)
    except InputError:
        return None


def _stands_for(source: DataAtHand, stage: Stage, labels: Labels, *, in_place: bool) -> bool:
    """Whether the source is a later state of the stage's data.

    In another place than that, it must have most of each class.
    """
    found = collections.defaultdict(list)
    for task, samples in enumerate(_trained(stage)):
        for sample in samples:
            group = None if in_place else (task, min(labels.get(sample, [_UNKNOWN])))
            found[group].append(sample in source.places)
    shares = [sum(group) / len(group) for group in found.values()]
    return bool(shares) and (min(shares) >= _STILL_THERE if in_place else min(shares) > 0.5)


def _renames(
    source: DataAtHand, earlier: list[Stage], names: list[str], labels: Labels
) -> dict[str, str]:
    """The classes whose samples all lie under one other name, which no other class keeps."""
    common: dict[int, set[str]] = {}
    for index in source.holds:
        for sample in (s for task in _trained(earlier[index]) for s in task if s in source.places):
            for label in labels.get(sample, ()):
                now = source.classes_of(sample)
                common[label] = common.get(label, now) & now
    counts = collections.Counter(names)
    found = {
        names[label]: min(now)
        for label, now in common.items()
        if len(now) == 1 and names[label] not in now and counts[names[label]] == 1
    }
    others = [stage for index, stage in enumerate(earlier) if index not in source.holds]
    elsewhere = {names[label] for stage in others for task in labels_of(stage) for label in task}
    while True:
        taken = collections.Counter(found.get(name, name) for name in names)
        # Two classes may swap names only if all of their samples have been swapped.
        valid = {
            old: new
            for old, new in found.items()
            if taken[new] == 1 and not (new in counts and {old, new} & elsewhere)
        }
        if valid == found:
            return found
        found = valid


def _adopted(renames: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """The new names that a source does not use yet."""
    return {old: new for old, new in renames.items() if own.get(old) != new} | {
        new: renames[old] for old, new in own.items() if renames[old] != new
    }


def _by_spelling(given: Iterable[str], names: list[str]) -> dict[str, str]:
    """For a name that differs only in its case from that of one known class, the known one."""
    known = collections.defaultdict(list)
    for name in names:
        known[plain_spelling(name)].append(name)
    alike = {name: known.get(plain_spelling(name), []) for name in given}
    return {name: same[0] for name, same in alike.items() if len(same) == 1 and same != [name]}


def _composed(first: Mapping[str, str], then: Mapping[str, str]) -> dict[str, str]:
    """The renaming that has the effect of both, one after the other."""
    both = dict(then) | {old: then.get(new, new) for old, new in first.items()}
    return {old: new for old, new in both.items() if old != new}


def _by_order(source: DataAtHand, earlier: list[Stage], names: list[str]) -> Labels:
    """An older checkpoint lists a task's samples class by class, so one out of order has moved."""
    labels = {}
    for stage in (earlier[index] for index in source.holds):
        for samples, classes in zip(_trained(stage), labels_of(stage), strict=True):
            least = 0
            for sample in filter(source.places.__contains__, samples):
                now = source.classes_of(sample)
                label = min(
                    (c for c in classes if c >= least and names[c] in now), default=_UNKNOWN
                )
                labels[sample], least = {label}, max(least, label)
    return labels


def _compare(result: Review, source: DataAtHand, labels: Labels) -> None:
    held = {s for index in source.holds for task in _trained(result.stages[index]) for s in task}
    result.removed |= held - source.places.keys()
    # In a table of few distinct rows, a known row with another label is a new observation.
    is_discrete = source.dataset.format.example.dim() == 2 and any(
        len(source.classes_of(sample)) > 1 for sample in source.places
    )
    for sample in filter(labels.__contains__, source.places):
        before = {"another class" if c == _UNKNOWN else result.names[c] for c in labels[sample]}
        now = source.classes_of(sample)
        moved = not before <= now if sample in held and not is_discrete else not before & now
        if moved and (sample in held or not is_discrete):
            line = f"{source.name_of(sample)} was {min(before - now)}, and is {min(now)}"
            result.relabelled[sample] = line


def relearned_tasks(
    review: Review, device: torch.device, seed: int, *, tasks_given: bool
) -> tuple[list[Stage], list[Task]]:
    """The stages and tasks of all data as it is now. A held-out sample stays held out."""
    _check_at_hand(review)
    *others, given = review.sources
    sides = review.stages[-1]["after"]
    before = history.empty() | {"train_side": sides["train_side"], "test_side": sides["test_side"]}
    loaded: list[Stage] = []
    tasks: list[Task] = []
    for source in review.sources:
        options, dataset = source.options, source.dataset
        if source in others:  # These options are for what is new.
            options = dataclasses.replace(
                options, tasks=(1,), class_order=(), class_seed=None, increment=None
            )
        splits = tasks_given and source is given
        if not loaded:
            plan = _as_before(review, dataclasses.replace(source, options=options), splits)
            wanted = [stages.stage_of(dataset, options, plan, (0, 0)) | {"before": before}]
        else:
            names = [name for task in tasks for name in task.new_names]
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", Notice)
                    wanted = extended(
                        loaded, names, dataset, options, tasks_given=splits, refusal=None
                    )
            except NothingNew:
                continue
        loaded, tasks = stages.load(wanted, dataset, options, device, seed)
    return loaded, tasks


def _as_before(review: Review, source: DataAtHand, tasks_given: bool) -> list[list[int]]:
    """Each known class goes to the task that first had it, and the new ones come last."""
    dataset, homes = source.dataset, dict[str, int]()
    if dataset.tasks:
        return selection.task_classes(dataset, source.options, tasks_given=False)
    earlier = [task for stage in review.stages for task in labels_of(stage)]
    for index, labels in enumerate(earlier):
        for label in labels:
            homes.setdefault(review.names[label], index)
    plan: list[list[int]] = [[] for _ in earlier]
    new: list[int] = []
    for number, name in enumerate(dataset.class_names):
        (plan[homes[name]] if name in homes else new).append(number)
    later = (
        selection.task_classes(dataset, source.options, new, tasks_given=tasks_given) if new else []
    )
    return [task for task in plan if task] + later


def _check_at_hand(review: Review) -> None:
    missing = set(review.stages[-1]["after"]["trained"].tolist()) - review.removed
    for source in review.sources:
        missing -= source.places.keys()
    if missing:
        raise InputError(
            f"{review.changes or 'a class has another name'}. Its classes can be learned again, "
            f"but {len(missing)} of its other samples are not at hand: give a --dataset that has "
            "them too"
        )
    for sample, line in review.relabelled.items():
        holders = [source for source in review.sources if sample in source.places]
        for other in holders[:-1]:
            if other.classes_of(sample) != holders[-1].classes_of(sample):
                raise InputError(
                    f"{line}, but {other.name_of(sample)} and {holders[-1].name_of(sample)} are "
                    "one sample with different labels: correct or remove the wrong one"
                )
