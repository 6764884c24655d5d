"""The store's file: what goes wrong with it costs time, and never gives a wrong value."""

import contextlib
import os
import sqlite3
import stat
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cltrain.cli import main
from cltrain.errors import Notice
from cltrain.features import store as module
from cltrain.features.store import Store
from cltrain.options.run import CacheOptions

KEYS = [b"%03d" % number for number in range(40)]
RIGHT = {key: key * 300 for key in KEYS}


def fill(store, model=b"model", pause=0.0):
    """Asks for all keys, checks the answer, and returns those that had to be computed."""
    computed = []

    def compute(keys):
        time.sleep(pause)
        computed.extend(keys)
        return [RIGHT[key] for key in keys]

    assert store.filled(model, KEYS, compute, 4) == RIGHT
    return computed


@pytest.fixture
def store():
    return Store(CacheOptions())


def test_it_is_private_and_in_the_users_cache(store, cache_home):
    assert fill(store) == KEYS
    assert fill(Store(CacheOptions())) == []
    assert fill(store, b"other") == KEYS
    assert store.folder.parent == cache_home / "clkernels"
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (store.folder, *store.folder.iterdir())]
    assert modes == [0o700, 0o600]


def test_another_users_store_is_not_read(store, monkeypatch):
    fill(store)
    monkeypatch.setattr(os, "geteuid", lambda: store.folder.stat().st_uid + 1)
    with pytest.warns(Notice, match="another user"):
        assert fill(store) == KEYS


def test_an_interrupted_pass_keeps_what_it_has_done(store):
    compute = mock.Mock(side_effect=[[RIGHT[key] for key in KEYS[:4]], KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt):
        store.filled(b"model", KEYS, compute, 4)
    assert fill(store) == KEYS[4:]


def test_the_claims_of_a_killed_process_are_left_to_the_end_and_then_taken(store, monkeypatch):
    monkeypatch.setattr(module, "CLAIM_SECONDS", 0.5)
    with mock.patch.object(Store, "put"):  # It claims, and never delivers.
        store.filled(b"model", KEYS[:4], lambda keys: keys, 4)
    computed = fill(store)
    assert sorted(computed) == KEYS
    assert computed[:4] == KEYS[4:8]


def test_writers_share_the_work():
    with ThreadPoolExecutor(3) as pool:
        shares = list(pool.map(lambda _: fill(Store(CacheOptions()), pause=0.03), range(3)))
    assert sorted(key for share in shares for key in share) == KEYS
    assert sum(map(bool, shares)) > 1


def test_a_damaged_or_misplaced_entry_is_computed_again(store):
    fill(store)
    with contextlib.closing(sqlite3.connect(store.file)) as db, db:
        other = "(SELECT value FROM entries WHERE key = x'303030')"
        for key, value in zip(KEYS[1:], ("substr(value, 1, 99)", "NULL", "7", other), strict=False):
            db.execute(f"UPDATE entries SET value = {value} WHERE key = ?", (key,))
    assert fill(store) == KEYS[1:5]
    assert fill(store) == []


@given(st.integers(0, 9), st.integers(0, 200), st.binary(min_size=1, max_size=30), st.booleans())
def test_a_damaged_file_gives_right_values(page, offset, noise, cuts):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        fill(store := Store(CacheOptions(cache_dir=folder)))
        with store.file.open("r+b") as file:
            file.seek(16384 * page + offset)
            file.write(noise)
            file.truncate(None if cuts else store.size())
        fill(store)


def test_a_file_that_is_no_database_is_replaced(store):
    fill(store)
    store.file.write_bytes(b"noise" * 1000)
    assert (fill(store), fill(store)) == (KEYS, [])


@pytest.mark.parametrize("pragma", ["max_page_count = 1", "query_only = ON"])
def test_a_full_or_read_only_disk_still_serves_what_it_has(store, monkeypatch, pragma):
    fill(store)
    connect = sqlite3.connect

    def limited(*args, **options):
        (db := connect(*args, **options)).execute(f"PRAGMA {pragma}")
        return db

    monkeypatch.setattr(sqlite3, "connect", limited)
    with pytest.warns(Notice, match="costs only time") as notices:
        assert fill(store, b"other") == KEYS
    assert fill(store) == []
    assert len(notices) == 1


def test_a_folder_that_cannot_be_made_costs_only_time(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.warns(Notice, match="--cache-dir"):
        assert fill(Store(CacheOptions(cache_dir=str(tmp_path / "file")))) == KEYS


def test_the_model_that_was_used_longest_ago_makes_room():
    store = Store(CacheOptions(cache_size=0.9 * 2**-10))
    values = dict.fromkeys(KEYS, bytes(5000))
    for model in (b"a", b"b", b"c"):
        store.put(model, values)
        store.note_use(b"a", "")
    assert store.get(b"b", KEYS) == values
    store.put(b"d", values)
    assert [len(store.get(model, KEYS)) == 40 for model in (b"a", b"b", b"d")] == [1, 0, 1]
    assert store.size() <= 0.9 * 2**20


def test_the_command_shows_it_and_clears_only_its_own_files(tmp_path, capsys):
    flags = ["--cache-dir", str(tmp_path)]
    assert main(["cache", *flags]) == main(["cache", "clear", *flags]) == 0
    assert not list(tmp_path.iterdir())
    fill(store := Store(CacheOptions(cache_dir=str(tmp_path))))
    store.note_use(b"model", "[bold]my-vit")
    for folder in (tmp_path, store.folder):
        (folder / "notes.sqlite").write_text("mine")
    assert main(["cache", *flags]) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "[bold]my-vit" in line)
    assert " 40 " in line
    assert main(["cache", "clear", *flags]) == 0
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["notes.sqlite"] * 2
