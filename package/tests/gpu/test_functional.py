import numpy as np
import pytest

from oarlock._dtypes import COMPUTE
from oarlock.optimizer.functional import adam_, adamw_
from tests.gpu.pairs import assert_near, put
from tests.optimizer.common import each_dtype, normal


@each_dtype
@pytest.mark.parametrize(("function", "stride"), [(adam_, 1), (adamw_, 2)])
def test_the_functions_agree_with_the_cpu(function, stride, dtype):
    results = []
    for move in np.array, put:
        param, grad = map(move, normal([43 * stride] * 2, 0, dtype))
        names = ["moment1", "moment2", "moment2_max"] + ["master"] * (dtype.itemsize == 2)
        state = {name: move(np.zeros(43, COMPUTE[dtype])) for name in names}
        for step in 1, 2:
            function(param[::stride], grad[::stride], step=step, learning_rate=0.1, **state)
        results.append([param, *state.values()])
    for expected, actual in zip(*results, strict=True):
        assert_near(actual, expected)


def test_arrays_on_two_devices_are_refused():
    param, grad, moment = (put(np.ones(2)) for _ in range(3))
    with pytest.raises(ValueError, match=r"moment2 has shape \[2\] on cpu, but param .* on gpu"):
        adam_(param, grad, moment1=moment, moment2=np.ones(2), step=1)
