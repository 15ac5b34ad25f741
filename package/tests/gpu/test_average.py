"""Averages on the GPU, and Prodigy while its estimate rises."""

import numpy as np
import pytest

import oarlock as ol
from oarlock._runtime import devices
from oarlock.optimizer import SGD, Prodigy, ScheduleFreeAdamW
from tests.gpu.pairs import Pair, assert_near, each_home, fetch
from tests.optimizer.common import assert_identical


@pytest.mark.parametrize(("cls", "options"), [(SGD, {"ema_decay": 0.5}), (ScheduleFreeAdamW, {})])
@pytest.mark.parametrize("dtype", [ol.float32, ol.bfloat16], ids=str)
@each_home
def test_the_average_is_that_of_the_cpu_and_the_weights_come_back(cls, options, dtype, offload):
    pair = Pair(cls, dtype, offload=offload, **options).train()
    before = list(map(fetch, pair.device))
    with pair.cpu.averaged(), pair.gpu.averaged():
        assert (fetch(pair.device[0]) != before[0]).any()
        for actual, expected in zip(pair.device, pair.host, strict=True):
            assert_near(actual, expected)
    assert_identical(list(map(fetch, pair.device)), before)


@each_home
def test_prodigys_estimate_rises_as_on_the_cpu(offload):
    pair = Pair(Prodigy, ol.float64, d0=0.1, d_coef=4.0, offload=offload).train([0, 0, 0])
    pair.assert_agree()
    actual, expected = (each.state_dict()["common"]["d"] for each in (pair.gpu, pair.cpu))
    assert_near(actual, expected)
    assert expected > 0.1


def test_the_weights_stay_if_the_host_has_no_room_for_their_copy(monkeypatch):
    pair = Pair(SGD, ol.float32, offload=True, ema_decay=0.5).train()
    before, move = list(map(fetch, pair.device)), devices.move

    def failing(array, place):
        if place == "cpu" and devices.place_of(array) != "cpu" and array.dtype == ol.float32:
            raise MemoryError
        return move(array, place)

    with monkeypatch.context() as patch:
        patch.setattr(devices, "move", failing)
        with pytest.raises(MemoryError), pair.gpu.averaged():
            pass
    assert_identical(list(map(fetch, pair.device)), before)


@pytest.mark.filterwarnings("ignore:a gradient was not finite")
@pytest.mark.parametrize(
    ("cls", "options"), [(SGD, {"ema_decay": 0.5}), (ScheduleFreeAdamW, {}), (Prodigy, {})]
)
@each_home
def test_a_skipped_first_step_keeps_no_copy_of_the_weights(cls, options, offload):
    options = options | {"offload": offload, "grad_clip": ol.nn.ClipGradByGlobalNorm(1.0)}
    skipping, fresh = Pair(cls, **options), Pair(cls, **options)
    skipping.step([np.full_like(weight, np.inf) for weight in skipping.host])
    for pair in skipping, fresh:
        for weight in pair.host + pair.device:
            weight += 10
        pair.train()
    for side in "cpu", "gpu":
        assert_identical(*(getattr(pair, side).state_dict()["state"] for pair in (skipping, fresh)))
