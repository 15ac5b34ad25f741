"""The disk cache keeps to its size limit, and deletes only its own files."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from oarlock._runtime import cache
from oarlock._runtime.fingerprint import Fingerprint
from tests.processes import python

LIMIT = 10**6
PAYLOAD = bytes(240_000)  # four fit, and three do once the cache is trimmed
DAY = 24 * 3600


@pytest.fixture(autouse=True)
def _small_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OARLOCK_CACHE_MAX_MB", "1")


def entry(name):
    return cache.CacheEntry(Fingerprint(name, complete=True), "target")


def age(path, days):
    then = time.time() - days * DAY
    os.utime(path, (then, then))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_the_least_recently_used_entries_go_first():
    for days, name in zip((4, 3, 2, 1), "abcd", strict=True):
        entry(name).write(PAYLOAD)
        age(entry(name)._path, days)
    assert entry("a").read() == PAYLOAD
    entry("e").write(PAYLOAD)
    assert [name for name in "abcde" if entry(name).read()] == ["a", "d", "e"]


def test_the_limit_holds_after_every_write_though_few_list_the_folder(tmp_path, monkeypatch):
    listings = []
    trim = cache._trim
    monkeypatch.setattr(cache, "_trim", lambda *given: listings.append(given) or trim(*given))
    for index in range(200):
        entry(str(index)).write(bytes(10_000))
        assert size_of(tmp_path) <= LIMIT
    assert size_of(tmp_path) > 0.85 * LIMIT
    assert len(listings) < 20


def test_reading_a_recent_entry_lists_nothing_and_writes_nothing(monkeypatch):
    entry("a").write(PAYLOAD)
    with monkeypatch.context() as patch:
        for name in ("listdir", "scandir", "utime"):
            patch.delattr(os, name)
        assert entry("a").read() == PAYLOAD


def test_an_entry_above_the_limit_is_not_stored_and_pushes_nothing_out():
    entry("small").write(b"code")
    entry("large").write(bytes(LIMIT))
    assert (entry("small").read(), entry("large").read()) == (b"code", None)


def test_a_limit_of_zero_empties_the_cache(tmp_path, monkeypatch):
    entry("a").write(b"code")
    monkeypatch.setenv("OARLOCK_CACHE_MAX_MB", "0")
    entry("b").write(b"code")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("text", ["1GB", "-1", "0.5"])
def test_a_malformed_limit_is_refused(text, monkeypatch):
    monkeypatch.setenv("OARLOCK_CACHE_MAX_MB", text)
    with pytest.raises(ValueError, match="OARLOCK_CACHE_MAX_MB must be a whole number"):
        entry("a")


WRITER = """
import os, sys
from oarlock._runtime import cache
from oarlock._runtime.fingerprint import Fingerprint
def entry(name):
    return cache.CacheEntry(Fingerprint(name, True), "target")
"""


def test_a_killed_writers_file_goes_once_it_is_old_and_other_files_stay(tmp_path):
    python("-c", WRITER + "os.replace = lambda *_: os._exit(0)\nentry('a').write(b'code')")
    (abandoned,) = tmp_path.iterdir()
    in_progress = abandoned.with_suffix(".recent")
    in_progress.touch()
    others = [tmp_path / name for name in ("notes.txt", "tmp12345678", "0" * 64)]
    for path in others:
        path.write_bytes(bytes(LIMIT))
    for path in abandoned, *others:
        age(path, 1)
    entry("b").write(b"code")
    assert set(tmp_path.iterdir()) == {in_progress, *others, entry("b")._path}


def test_a_failed_write_leaves_no_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "replace", full)
    entry("a").write(b"code")
    assert not os.listdir(tmp_path)


def test_processes_that_evict_each_others_entries_read_them_whole_or_not_at_all(tmp_path):
    program = """
hits = 0
for index in range(300):
    name = str(index * int(sys.argv[1]) % 41)
    payload = name.encode() * 40_000
    entry(name).write(payload)
    found = entry(name).read()
    assert found in (payload, None)
    hits += found == payload
print(hits)
"""
    with ThreadPoolExecutor(3) as threads:
        hits = list(threads.map(lambda step: int(python("-c", WRITER + program, step)), (1, 2, 3)))
    assert min(hits) > 0
    entry("last").write(b"code")
    assert size_of(tmp_path) <= LIMIT
    assert {path.suffix for path in tmp_path.iterdir()} == {".oarlock"}
