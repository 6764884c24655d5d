"""The store that runs share: an SQLite file of values under the keys of a model and a sample.

It is only a cache. Whatever goes wrong with it, a caller is told that a value is missing.
"""

import contextlib
import hashlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from cltrain.errors import StorageError, notify
from cltrain.options.run import CacheOptions

T = TypeVar("T")
Values = dict[bytes, bytes]

CLAIM_SECONDS = 20.0
"""For so long, others leave a sample to the process that has claimed it, which may have died."""
_BUSY_SECONDS, _REST_SECONDS, _POLL_SECONDS = 10.0, 60.0, 0.05
_CHECK_BYTES = 8
_DAMAGED = "SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR"
# The journal is the plain one, since write-ahead logging fails on a cluster's network file system.
_SETUP = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS models (key BLOB PRIMARY KEY, name TEXT, used REAL);
CREATE TABLE IF NOT EXISTS entries (model BLOB, key BLOB, value BLOB, UNIQUE (model, key));
CREATE TABLE IF NOT EXISTS claims (model BLOB, key BLOB, since REAL, UNIQUE (model, key));
PRAGMA user_version = 1;
COMMIT;
"""


class Listed(NamedTuple):
    """One model's share of the store."""

    name: str
    entries: int
    bytes: int
    used: float


class Store:
    """Any number of processes may use it at once. It keeps no connection between calls."""

    def __init__(self, options: CacheOptions) -> None:
        self.folder = _cache_folder(options.cache_dir) / "feature-store"
        self.file = self.folder / "features-1.sqlite"
        self.limit = int(options.cache_size * 2**30)
        self._failed_at: dict[bool, float] = {}
        """When reading (False) and writing (True) last failed."""

    def get(self, model: bytes, keys: Sequence[bytes]) -> Values:
        """The values that are there and whole."""

        def read(db: sqlite3.Connection) -> Values:
            return {key: value for key in keys if (value := _value(db, model, key)) is not None}

        return self._attempt(read, {}, writes=False)

    def put(self, model: bytes, values: Mapping[bytes, bytes]) -> None:
        """Adds the values, ends the claims on them, and makes room."""

        def write(db: sqlite3.Connection) -> None:
            rows = [(model, key, _check(model, key, v) + v) for key, v in values.items()]
            db.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)
            db.execute("INSERT OR IGNORE INTO models VALUES (?, '', ?)", (model, time.time()))
            _release(db, model, list(values))
            self._evict(db)

        self._attempt(write, None, writes=True)

    def note_use(self, model: bytes, name: str) -> None:
        """Puts the model last in the order of eviction."""
        statement, row = (
            "INSERT OR REPLACE INTO models VALUES (?, ?, ?)",
            (model, name, time.time()),
        )
        self._attempt(lambda db: db.execute(statement, row), None, writes=True)

    def filled(
        self,
        model: bytes,
        keys: Sequence[bytes],
        compute: Callable[[list[bytes]], list[bytes]],
        at_once: int,
    ) -> Values:
        """A value for every key. Missing ones are computed, unless another process is at them."""
        found = self.get(model, keys)
        missing, progressed = list(dict.fromkeys(keys)), time.monotonic()
        while missing := [key for key in missing if key not in found]:
            arrived, claimed = self._claim(model, missing, at_once)
            found |= arrived
            if not (arrived or claimed) and time.monotonic() > progressed + 2 * CLAIM_SECONDS:
                claimed = missing[:at_once]  # A damaged claim may never expire.
            if claimed:
                try:
                    computed = dict(zip(claimed, compute(claimed), strict=True))
                except BaseException:
                    self._attempt(lambda db: _release(db, model, claimed), None, writes=True)  # noqa: B023
                    raise
                self.put(model, computed)
                found |= computed
                progressed = time.monotonic()
            elif arrived:
                progressed = time.monotonic()
            else:
                time.sleep(_POLL_SECONDS)
        return found

    def listing(self) -> list[Listed]:
        """What it holds, with the latest model first."""
        query = """
            SELECT name, count(*), sum(length(value)), used FROM entries
            JOIN models ON model = models.key GROUP BY model ORDER BY used DESC
        """
        return self._attempt(lambda db: [Listed(*r) for r in db.execute(query)], [], writes=False)

    def size(self) -> int:
        """The bytes that it takes on the disk."""
        return sum(os.path.getsize(file) for file in self._files() if os.path.isfile(file))

    def clear(self) -> None:
        """Deletes its own files, and nothing else in its folder."""
        try:
            for file in filter(os.path.lexists, self._files()):
                file.unlink(missing_ok=True)
        except OSError as error:
            raise StorageError(f"cannot delete {error.filename}: {error.strerror}") from error

    def _files(self) -> list[Path]:
        return [self.file, self.file.with_name(f"{self.file.name}-journal")]

    def _claim(self, model: bytes, keys: list[bytes], most: int) -> tuple[Values, list[bytes]]:
        """The values that others have added meanwhile, and keys that are now this process's."""

        def claim(db: sqlite3.Connection) -> tuple[Values, list[bytes]]:
            now, arrived, claimed = time.time(), {}, list[bytes]()
            db.execute("DELETE FROM claims WHERE NOT abs(since - ?) < ?", (now, CLAIM_SECONDS))
            statement = "INSERT OR IGNORE INTO claims VALUES (?, ?, ?)"
            for key in keys:
                if (value := _value(db, model, key)) is not None:
                    arrived[key] = value
                elif db.execute(statement, (model, key, now)).rowcount:
                    claimed.append(key)
                if len(claimed) == most:
                    break
            return arrived, claimed

        none_arrived: Values = {}
        return self._attempt(claim, (none_arrived, keys[:most]), writes=True)

    def _evict(self, db: sqlite3.Connection) -> None:
        """Drops entries of the models that were used longest ago."""
        query = """
            SELECT (page_count - freelist_count) * page_size
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size
        """
        oldest = "SELECT key FROM models ORDER BY used LIMIT 1"
        forget = "DELETE FROM models WHERE key = ?"
        drop = """
            DELETE FROM entries
            WHERE rowid IN (SELECT rowid FROM entries WHERE model = ? LIMIT 32)
        """
        while db.execute(query).fetchone()[0] > self.limit and (
            model := db.execute(oldest).fetchone()
        ):
            if not (db.execute(drop, model).rowcount or db.execute(forget, model).rowcount):
                break

    def _attempt(self, work: Callable[[sqlite3.Connection], T], otherwise: T, *, writes: bool) -> T:
        """Does the work in one transaction. After a failure, it is not tried for a while."""
        if writes in self._failed_at and time.monotonic() < self._failed_at[writes] + _REST_SECONDS:
            return otherwise
        for is_retry in (False, True):
            try:
                if not (writes or self.file.exists()):
                    break
                with self._transaction(writes) as db:
                    return work(db)
            except (sqlite3.Error, OSError) as error:
                if not is_retry and getattr(error, "sqlite_errorname", "").startswith(_DAMAGED):
                    with contextlib.suppress(StorageError):
                        self.clear()
                    continue
                if not self._failed_at:
                    notify(
                        f"the store of features in {self.folder} cannot be "
                        f"{'written' if writes else 'read'} ({error}), which costs only time: "
                        "--cache-dir moves it, and --cache false turns it off"
                    )
                self._failed_at[writes] = time.monotonic()
                break
        return otherwise

    @contextlib.contextmanager
    def _transaction(self, writes: bool) -> Iterator[sqlite3.Connection]:
        if writes:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if hasattr(os, "geteuid") and self.folder.stat().st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
        with contextlib.suppress(FileExistsError, PermissionError):
            self.file.touch(0o600, exist_ok=False)  # SQLite gives its journal the same mode.
        db = sqlite3.connect(self.file, timeout=_BUSY_SECONDS, isolation_level=None)
        with contextlib.closing(db):
            db.execute("PRAGMA synchronous = OFF")  # Each value has a checksum instead.
            if not db.execute("PRAGMA user_version").fetchone()[0]:
                db.executescript(_SETUP)
            db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield db
            db.execute("COMMIT")


def _cache_folder(given: str | None) -> Path:
    if given:
        return Path(os.path.expanduser(given)).absolute()
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "clkernels")


def _check(model: bytes, key: bytes, value: bytes) -> bytes:
    """It covers the keys too, since a damaged index could lead to another sample's value."""
    return hashlib.sha256(model + key + value).digest()[:_CHECK_BYTES]


def _value(db: sqlite3.Connection, model: bytes, key: bytes) -> bytes | None:
    query = "SELECT CAST(value AS BLOB) FROM entries WHERE model = ? AND key = ?"
    stored = (db.execute(query, (model, key)).fetchone() or [None])[0] or b""
    value = stored[_CHECK_BYTES:]
    return value if stored[:_CHECK_BYTES] == _check(model, key, value) else None


def _release(db: sqlite3.Connection, model: bytes, keys: list[bytes]) -> None:
    db.executemany("DELETE FROM claims WHERE model = ? AND key = ?", [(model, k) for k in keys])
