"""Keeping a run's training samples, and their copies, out of what it is scored on.

A sample is known by its fingerprint, a hash of its contents. Its original is the first sample of
its data set that has the same contents, or that is the same picture, resized or mirrored, or the
same text but for its case and punctuation.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cltrain.data.convert import tokens
from cltrain.data.dataset import Dataset, held_out
from cltrain.data.samples import Samples, fingerprint, joined_stream
from cltrain.errors import InputError, notify

Namer = Callable[[int], str]
"""From a sample's place in a task's training or test samples to what its user calls it."""
Members = tuple[Tensor, Tensor]
"""The fingerprints of a task's training samples, and of its test samples."""

_NAMED = 10
_THUMBNAIL, _ROWS_AT_ONCE = 16, 256
# A resized or compressed copy lies nearer than this share of the usual distance in its class. A
# user is told of one only below the second share, which distinct pictures do not reach.
_NEAR, _SURELY_NEAR = 0.25, 0.08
_LIKE_IMAGES = "test images look like resized, compressed or mirrored training images"
_LIKE_TEXTS = "test texts are training texts but for their case or punctuation"


class History(TypedDict):
    """The fingerprints of a run's samples, over all of its data sets. A checkpoint holds it."""

    trained: Tensor
    scored: Tensor
    train_side: Tensor
    """The samples that were not held out, in data sets that came without a test part."""
    test_side: Tensor
    """The samples that were held out of those data sets."""
    labelled: NotRequired[Tensor]
    """Rows of a trained sample and the label that it had. Older checkpoints lack it."""


def empty() -> History:
    """The history of a run that has seen no data."""
    none = torch.zeros(0, dtype=torch.int64)
    return History(trained=none, scored=none, train_side=none, test_side=none)


def originals_of(samples: Samples, dataset: Dataset, share: float = _NEAR) -> Tensor:
    """For each of these samples of the data set, the row of its original."""
    ids, thumbnails = list[int](), []
    for block in samples.blocks():
        if tokenizer := dataset.format.tokenizer:
            ids += map(fingerprint, tokens.wordings(block, tokenizer))
        else:
            ids += map(fingerprint, block.cpu().contiguous().numpy())
        if dataset.has_own_pictures:
            sides = min(_THUMBNAIL, block.shape[2]), min(_THUMBNAIL, block.shape[3])
            thumbnails.append(F.adaptive_avg_pool2d(block.cpu().float().mean(1), sides).half())
    _, firsts, places = np.unique(np.array(ids, np.int64), return_index=True, return_inverse=True)
    links = torch.from_numpy(firsts[places])
    if thumbnails:
        small, mirrors = torch.cat(thumbnails), dataset.format.revision > 3
        distinct = (links == torch.arange(len(links))).nonzero()[:, 0]
        labels = samples.labels.cpu()[distinct]
        for rows in distinct[labels.argsort(stable=True)].split(labels.bincount().tolist()):
            links[rows] = rows[_first_alike(small[rows].float(), share, mirrors)]
    return _followed(links)


def _first_alike(thumbnails: Tensor, share: float, mirrors: bool) -> Tensor:
    """For each thumbnail of one class, the first that lies within `share` of the usual distance."""
    own = torch.arange(len(thumbnails))
    if len(own) < 3:
        return own
    mean = thumbnails.flatten(1).mean(0)
    plain, mirrored = thumbnails.flatten(1) - mean, thumbnails.flip(2).flatten(1) - mean
    limit = share * torch.pdist(plain[:: len(own) // _ROWS_AT_ONCE + 1]).median()
    links = own.clone()
    for rows in own.split(_ROWS_AT_ONCE):
        are_near = torch.cdist(plain[rows], plain[: rows[-1] + 1]) < limit
        if mirrors:
            are_near |= torch.cdist(mirrored[rows], plain[: rows[-1] + 1]) < limit
        are_near[torch.arange(len(rows)), rows] = True
        links[rows] = are_near.byte().argmax(1)
    links = _followed(links)
    # Images that vary in just one way, such as brightness, form a chain and are no copies.
    return own if 2 * links.bincount().max() > max(4, len(own)) else links


def _followed(links: Tensor) -> Tensor:
    while not torch.equal(further := links[links], links):
        links = further
    return links


def _held_together(labels: Tensor, originals: Tensor, rows: Tensor, share: float) -> Tensor:
    """Which of the masked `rows` to score on. A copy goes where its original goes."""
    leaders = rows & (originals == torch.arange(len(labels)))
    held = torch.zeros_like(rows)
    held[leaders] = held_out(labels[leaders], share)
    return held[originals][rows]


class Ledger:
    """Keeps earlier training samples out of the test sets while a run's tasks are built.

    For each data set, call `begin` and then `screen` for each of its tasks. With `records` false,
    as on resuming, the history is already stored, and only what screening needs is read.
    """

    def __init__(self, *, records: bool) -> None:
        self.records = records
        self._found: dict[str, list[Tensor]] = {key: [] for key in empty()}
        self._left_out = 0
        self._labelled: list[Tensor] = []
        self._trained: list[tuple[Tensor, Namer]] = []
        self._scored: list[tuple[Tensor, Namer]] = []
        self._near_copies: list[str] = []
        self._likeness = ""
        self.members: dict[int, Members] = {}
        """By the index of each task that has been screened, if it records."""

    def begin(self, dataset: Dataset, before: History | None, *, joins: bool = True) -> Dataset:
        """The data set, split so that each sample stays on the side where the run first had it.

        `before` is the run's history when it was given the data set. A data set that has a test
        part of its own is returned unchanged. `joins` keeps copies on one side.
        """
        if (unsplit := dataset.unsplit) is None or not (self.records or before or joins):
            return dataset
        ids = (
            unsplit.samples.fingerprints() if unsplit.fingerprints is None else unsplit.fingerprints
        )
        before = before or empty()
        in_train = torch.isin(ids, before["train_side"]) | torch.isin(ids, before["trained"])
        in_test = torch.isin(ids, before["test_side"])
        # Copies of one sample that lay on both sides keep the usual split.
        held, new = torch.where(in_train & in_test, unsplit.held, in_test), ~(in_train | in_test)
        labels, alone = unsplit.samples.labels, torch.arange(len(ids))
        originals = originals_of(unsplit.samples, dataset) if joins else alone
        follows = new & torch.isin(originals, originals[~new])
        held[follows] = ~torch.isin(originals[follows], originals[~new & ~held])
        new &= ~follows
        held[new] = _held_together(labels, originals, new, unsplit.share)
        if not held.any():  # Each class is one sample, however often. `close` says so.
            held[new] = _held_together(labels, alone, new, unsplit.share)
        self._found["train_side"].append(ids[~held])
        self._found["test_side"].append(ids[held])
        return dataclasses.replace(
            dataset, train=unsplit.samples[~held], test=unsplit.samples[held]
        )

    def screen(
        self,
        index: int,
        train: Samples,
        test: Samples,
        before: History | None,
        names: tuple[Namer, Namer],
    ) -> Samples:
        """A task's test samples, without those that the run trained on before this data set."""
        before = before or empty()
        if not (self.records or len(before["trained"])):
            return test
        ids = test.fingerprints()
        # A copy that was already scored stays, so that the task's accuracies remain comparable.
        leaked = torch.isin(ids, before["trained"]) & ~torch.isin(ids, before["scored"])
        if leaked.all():
            raise InputError(
                f"the run has trained on every test sample of task {index + 1}: give test samples "
                "that it has not seen"
            )
        kept = (~leaked).nonzero()[:, 0]
        if leaked.any():
            self._left_out += int(leaked.sum())
            ids, test = ids[~leaked], test[(~leaked).to(test.labels.device)]
        if self.records:
            self.members[index] = (trained := train.fingerprints()), ids
            self._labelled.append(torch.stack([trained, train.labels.cpu()], 1))
            self._trained.append((trained, names[0]))
            self._scored.append((ids, lambda place: names[1](int(kept[place]))))
            self._found["trained"].append(trained)
            self._found["scored"].append(ids)
        return test

    def look_for_near_copies(
        self, dataset: Dataset, train: Samples, test: Samples, names: tuple[Namer, Namer]
    ) -> None:
        """Notes the test samples of a user's own split that are training samples, changed."""
        if self.records:
            self._likeness = _LIKE_TEXTS if dataset.format.tokenizer else _LIKE_IMAGES
            originals = originals_of(joined_stream(train, test), dataset, _SURELY_NEAR)[
                len(train) :
            ]
            places = (originals < len(train)).nonzero()[:, 0]
            sources = originals[places]
            differ = test[places].fingerprints() != train[sources].fingerprints()
            for place, source in zip(
                places[differ].tolist(), sources[differ].tolist(), strict=True
            ):
                self._near_copies.append(f"{names[1](place)} is like {names[0](source)}")

    def close(self, earlier: History | None) -> History:
        """Tells the user what was found, and returns the history with the tasks' samples added."""
        before: Any = earlier or empty()
        after: Any = {
            key: torch.cat([before[key], *ids]).unique() for key, ids in self._found.items()
        }
        labelled = [before["labelled"]] if "labelled" in before else []
        after["labelled"] = torch.from_numpy(
            np.unique(torch.cat(labelled + self._labelled), axis=0)
        )
        if self._left_out:
            notify(
                f"{self._left_out} test samples are not scored, because the run has trained on "
                "them before"
            )
        self._name_copies(after["trained"])
        if self._near_copies:
            notify(
                f"{len(self._near_copies)} {self._likeness}, which can make the accuracy look too "
                f"high: {_some_of(self._near_copies)}"
            )
        return after

    def _name_copies(self, trained: Tensor) -> None:
        scored = torch.cat(self._found["scored"])
        if not (count := int(torch.isin(scored, trained).sum())):
            return
        pairs = (
            f"{name(place)} is {self._trained_as(ids[place])}"
            for ids, name in self._scored
            for place in torch.isin(ids, trained).nonzero()[:, 0].tolist()
        )
        notify(
            f"{count} of the {len(scored)} samples that are scored are identical to samples that "
            f"the run trains on, which can make its accuracy look too high: {_some_of(pairs)}"
        )

    def _trained_as(self, sample: Tensor) -> str:
        for ids, name in self._trained:
            if len(places := (ids == sample).nonzero()):
                return name(int(places[0]))
        return "in earlier data"


def _some_of(items: Iterable[str]) -> str:
    first = list(itertools.islice(items, _NAMED + 1))
    return "; ".join(first if len(first) <= _NAMED else [*first[:_NAMED], "and more"])
