"""A GPU leaves alone what the CPU does, and says so without making the host wait."""

import numpy as np
import pytest

import oarlock as ol
from oarlock._runtime import devices
from oarlock.optimizer import SGD, AdamW, Lamb, Muon
from oarlock.optimizer.functional import adamw_
from tests.gpu.pairs import Pair, each_home, fetch, put
from tests.optimizer.common import normal

SHAPES = [(6, 7), (3, 2), (5,)]


@pytest.mark.parametrize("cls", [AdamW, Lamb, Muon])
@pytest.mark.parametrize("dtype", [ol.float32, ol.bfloat16], ids=str)
@pytest.mark.parametrize("position", [(0, 1), (5, 6)], ids=["in a vector", "in the tail"])
@each_home
def test_a_result_that_is_not_finite_is_left_out_as_on_the_cpu(cls, dtype, position, offload):
    pair = Pair(cls, dtype, SHAPES, offload=offload).train([0])
    gradients = normal(SHAPES, 1, dtype)
    gradients[0][position] = np.nan
    with pytest.warns(RuntimeWarning, match="parameter 0 was not finite"):
        pair.cpu.apply_gradients(zip(pair.host, gradients, strict=True))

    def step_and_read():
        pair.gpu.apply_gradients(zip(pair.device, map(put, gradients), strict=True))
        pair.gpu.state_dict()

    with pytest.warns(RuntimeWarning, match="parameter 0 was not finite"):
        step_and_read()
    pair.assert_agree()
    pair.train([2]).assert_agree()


def test_a_later_step_gives_the_warning_if_nothing_is_read():
    weight = put(np.ones(2, np.float32))
    optimizer = SGD(0.5, {"w": weight})
    optimizer.apply_gradients([(weight, [np.inf, 1.0])])
    devices.fence()()
    with pytest.warns(RuntimeWarning, match="parameter w"):
        optimizer.apply_gradients([(weight, [1.0, 1.0])])
    assert fetch(weight).tolist() == [0.5, 0.0]


def test_the_functions_leave_it_out_too():
    param, moment1, moment2 = (put(np.zeros(2, np.float32)) for _ in range(3))

    def two_calls():
        for gradient in [np.nan, 1.0], [0.0, 0.0]:
            adamw_(param, gradient, moment1=moment1, moment2=moment2, step=1)
            devices.fence()()

    with pytest.warns(RuntimeWarning, match="not finite"):
        two_calls()
    assert [fetch(array).astype(bool).tolist() for array in (param, moment2)] == [[False, True]] * 2


@each_home
def test_two_optimizers_of_one_16_bit_weight_add_up_as_on_the_cpu(offload):
    results = []
    for move in np.array, put:
        weight = move(np.ones(1, ol.bfloat16))
        optimizers = [SGD(2**-9, [weight], offload=offload) for _ in range(2)]
        for _ in range(12):
            for optimizer, gradient in zip(optimizers, [1.0, -0.5], strict=True):
                optimizer.apply_gradients([(weight, [gradient])])
        results.append(fetch(weight).item())
    assert results[0] == results[1] < 1
