"""Averages on the GPU, and Prodigy while its estimate rises."""

import pytest

import oarlock as ol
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
