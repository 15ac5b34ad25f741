"""A file that cannot be loaded gets an error that says why."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
from tests.serialization.common import forge, python

GOOD = Path(__file__).with_name("version1.safetensors").read_bytes()


def refusal(content):
    with pytest.raises(ValueError, match=r"^the file is ") as caught:
        ol.load(io.BytesIO(content))
    return str(caught.value).removeprefix("the file is ")


def written(write):
    file = io.BytesIO()
    write(file, np.ones(3))
    return file.getvalue()


def test_a_file_cut_anywhere_is_called_truncated():
    assert {refusal(GOOD[:size]).split(":")[0] for size in range(len(GOOD))} == {"truncated"}


def test_a_flipped_bit_anywhere_is_noticed():
    for index in range(len(GOOD)):
        content = bytearray(GOOD)
        content[index] ^= 1 << index % 8
        # The first bytes hold the header's length, the signature and the version.
        assert refusal(content).startswith("damaged") or index < 46


@pytest.mark.parametrize("block", range(5))
def test_every_block_of_a_large_array_is_checked(block):
    file = io.BytesIO()
    ol.save(np.zeros(5 * 2**20, np.uint8), file)
    content = bytearray(file.getvalue())
    content[-1 - block * 2**20] = 1
    assert refusal(content).startswith("damaged: the data from byte")


def test_extra_bytes_are_damage():
    assert refusal(GOOD + b"\n\n") == "damaged: 2 bytes follow its last array"


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (pickle.dumps({"w": [1.0]}), "a pickle"),
        (written(np.savez), "a zip archive"),
        (written(np.save), "numpy.save"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html>", ""),
        (b"hello", ""),
    ],
    ids=["pickle", "npz", "npy", "lfs", "html", "short"],
)
def test_a_foreign_file_is_recognized(content, kind):
    assert refusal(content).startswith("not an Oarlock checkpoint")
    assert kind in refusal(content)


@pytest.mark.parametrize("version", [2, 10])
def test_a_newer_file_asks_for_an_upgrade(version):
    assert refusal(forge("0", {}, version=version)).startswith(
        f"in a newer format: it has version {version} "
    )


def test_errors_name_the_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="run"):
        ol.load(tmp_path / "run")
    (tmp_path / "run").touch()
    with pytest.raises(ValueError, match="run' is truncated"):
        ol.load(tmp_path / "run")


def test_malformed_headers_are_refused_in_bounded_memory_and_time():
    with python("-m", "tests.serialization.fuzz", 2000) as child:
        output = child.stdout.read()
    assert child.returncode == 0
    loaded, refused = map(int, output.split())
    assert loaded > 100  # so the checksums were right, and the parser was reached
    assert refused > 1000
