"""A save writes the whole file to the place meant, or raises."""

import io
import os
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from tests.optimizer.common import assert_identical
from tests.processes import python

STATE = {"w": np.arange(50_000.0), "epoch": 3}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("kind", [str, Path])
def test_a_tilde_is_the_home_folder(folder, kind):
    ol.save(STATE, kind("~/runs/last"))
    assert os.listdir(folder) == ["home"]
    assert_identical(ol.load(folder / "home/runs/last"), STATE)
    assert_identical(ol.load(kind("~/runs/last")), STATE)


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize(
    "path", ["s3://bucket/run", "gs://b/run", "file:///run", "~no-one-here/run"]
)
def test_a_place_that_is_not_on_this_machine_is_refused(folder, kind, path):
    with pytest.raises(ValueError, match=r"URL|does not exist"):
        ol.save(STATE, kind(path))
    with pytest.raises(ValueError, match=r"URL|does not exist"):
        ol.load(kind(path))
    assert not os.listdir(folder)


@pytest.mark.parametrize("name", ["epoch:3", "~draft", "./s3:/run"])
def test_a_name_that_only_resembles_one_is_a_file(folder, name):
    ol.save(STATE, name)
    assert (folder / name).is_file()


class Slow(io.RawIOBase):
    """Takes 1,000 bytes a call, until it is full."""

    def __init__(self, room, when_full):
        self.content, self.room, self.when_full = b"", room, when_full

    def write(self, data):
        piece = data[: min(1000, self.room - len(self.content))]
        self.content += piece
        return len(piece) or self.when_full


def test_a_file_that_takes_little_at_a_time_gets_everything():
    ol.save(STATE, file := Slow(10**9, 0))
    assert_identical(ol.load(io.BytesIO(file.content)), STATE)


@pytest.mark.parametrize("when_full", [0, None])
def test_a_file_that_stops_taking_is_an_error(when_full):
    with pytest.raises(OSError, match="did not take"):
        ol.save(STATE, Slow(5000, when_full))


def test_a_writer_that_reports_nothing_gets_everything_once():
    class Collector(list):
        write = list.append

    ol.save(STATE, pieces := Collector())
    assert_identical(ol.load(io.BytesIO(b"".join(pieces))), STATE)


def test_a_buffered_file_is_flushed(tmp_path):
    with open(tmp_path / "run", "wb") as file:
        ol.save({"epoch": 3}, file)
        assert ol.load(tmp_path / "run") == {"epoch": 3}


def test_a_save_in_a_thread_survives_the_end_of_the_script(tmp_path):
    # The main thread is held in its shutdown, still alive, after executors have been closed.
    program = """
import sys, threading, numpy as np, oarlock as ol
closed, saved = threading.Event(), threading.Event()
threading._register_atexit(lambda: (closed.set(), saved.wait(60)))
import concurrent.futures.thread as executors
def save():
    closed.wait()
    executors._python_exit()
    try:
        ol.save(np.ones(10**6), sys.argv[1])
    finally:
        saved.set()
threading.Thread(target=save).start()
"""
    python("-c", program, tmp_path / "run")
    assert ol.load(tmp_path / "run").sum() == 10**6
