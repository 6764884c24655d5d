"""`sweep-note.json`: what a sweep tells the report about one of its runs."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from cltrain.errors import InputError
from cltrain.options import fields
from cltrain.options.published import Published
from cltrain.options.sweep_file import Layout, names_from
from cltrain.store import upgrade
from cltrain.store.folder import NOTE, write_whole


@dataclass(frozen=True)
class Choice:
    """What tuning chose for a setting, and from what."""

    setting: str
    options: tuple[str, ...]
    """The options that were tuned."""
    chosen: str
    candidates: tuple[str, ...]
    scores: tuple[float, ...]
    """The mean validation score of each candidate."""
    diverged: tuple[str, ...]
    """The candidates that have no score, since a run of theirs diverged."""
    metric: str
    validation: float
    seeds: tuple[int, ...]


@dataclass(frozen=True)
class Note:
    """A run's part in its sweep. Nothing here changes what the run learns."""

    position: int = 0
    """Its place in the sweep file, by which rows and columns are ordered."""
    is_trial: bool = False
    """Whether it only served to tune."""
    layout: Layout = dataclasses.field(default_factory=Layout)
    names: dict[str, str] = dataclasses.field(default_factory=dict)
    choice: Choice | None = None
    published: tuple[Published, ...] = ()
    """The figures that others have published for its setting."""


def write(note: Note, folder: Path) -> None:
    """Writes the folder's note, unless it is there already."""
    data, file = json.dumps(dataclasses.asdict(note), indent=1).encode(), folder / NOTE
    if not (file.is_file() and file.read_bytes() == data):
        write_whole(file, lambda stream: stream.write(data))


def read(folder: Path) -> Note:
    """The folder's note, or the default for a run that no sweep has left one for."""
    if not (file := folder / NOTE).is_file():
        return Note()
    try:
        stored = upgrade.note(json.loads(file.read_bytes()))
        choice = stored["choice"] and fields.build(Choice, stored["choice"])
        if choice and len(choice.candidates) != len(choice.scores):
            raise ValueError("each candidate needs a score")
        layout, names = fields.build(Layout, stored["layout"]), names_from(stored["names"])
        published = tuple(fields.build(Published, figure) for figure in stored["published"])
        position, is_trial = int(stored["position"]), bool(stored["is_trial"])
        return Note(position, is_trial, layout, names, choice, published)
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{file} is damaged: run its sweep again, which rewrites it") from error
