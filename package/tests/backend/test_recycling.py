import pickle

import numpy as np
import pytest

import oarlock as ol
from oarlock._runtime import recycling

SHAPE = (300, 301)


def address(array):
    return array.ctypes.data


def test_the_memory_of_a_result_is_used_again():
    x = ol.ones(SHAPE)
    assert len({address(np.asarray(x + number)) for number in range(5)}) == 1


@pytest.mark.parametrize(
    "keep",
    [
        lambda y: y,
        lambda y: y.T[5:].detach(),
        lambda y: np.asarray(y)[1:, 2].view(np.uint32)[3:].view(np.float32),
        lambda y: np.from_dlpack(y),
        lambda y: memoryview(np.asarray(y)),
        lambda y: pickle.loads(pickle.dumps(y, 5)),
    ],
)
def test_but_not_while_anything_can_read_it(keep):
    x = ol.ones(SHAPE)
    kept = keep(x + 1)
    later = [x + 5 for _ in range(3)]
    assert (np.asarray(kept) == 2).all()
    assert (np.asarray(later) == 6).all()


def test_what_is_kept_has_a_limit_and_the_oldest_goes_first(monkeypatch):
    monkeypatch.setattr(recycling, "LIMIT", 2**21)
    arrays = [recycling.empty((2**17,), ol.float32) for _ in range(10)]
    last = address(arrays[-1])
    while arrays:
        del arrays[0]
    assert recycling.idle_bytes() == 2**21
    assert recycling.empty((2**20,), ol.float32).flags.owndata
    assert address(recycling.empty((2**17 - 5,), ol.float32)) == last


def test_a_write_to_a_result_is_seen_by_backward():
    w = ol.Parameter(ol.ones(SHAPE))
    factor = ol.ones(SHAPE) + 1
    loss = (w * factor).sum()
    factor[0] = 0
    with pytest.raises(RuntimeError, match="overwritten"):
        loss.backward()
