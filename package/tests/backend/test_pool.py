"""The pool under threads, fork and Ctrl-C."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oarlock as ol
from oarlock._runtime import pool
from tests.optimizer.common import assert_identical, normal, train
from tests.processes import python

LARGE = [(300, 400), (70000,)]


@pytest.fixture(autouse=True)
def _three_threads():
    before = ol.get_num_threads()
    ol.set_num_threads(3)
    yield
    ol.set_num_threads(before)


def test_each_index_runs_once_even_when_calls_nest():
    seen = []
    pool.for_each(40, lambda outer: pool.for_each(5, lambda inner: seen.append(5 * outer + inner)))
    assert sorted(seen) == list(range(200))


def test_all_threads_take_part():
    everyone, arrived = threading.Barrier(3, timeout=60), set()
    pool.for_each(3, lambda _: arrived.add(everyone.wait()))
    assert arrived == {0, 1, 2}


def test_an_exception_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        pool.for_each(20, lambda index: 1 / (index - 7))


def test_omp_num_threads_is_respected():
    program = "import oarlock; print(oarlock.get_num_threads())"
    assert python("-c", program, OMP_NUM_THREADS="1,4") == "1"


def test_threads_with_an_optimizer_each_do_not_disturb_one_another():
    def run(_):
        weights = normal(LARGE, 0)
        return train(ol.optimizer.Adam(parameters=weights), weights, range(10))

    with ThreadPoolExecutor(4) as threads:
        assert_identical(list(threads.map(run, range(4))), [run(0)] * 4)


def test_threads_that_share_an_optimizer_take_whole_steps():
    w, gradient = np.zeros(200_000), np.ones(200_000)
    optimizer = ol.optimizer.SGD(1.0, [w])
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: optimizer.apply_gradients([(w, gradient)]), range(200)))
    assert (w == -200).all()


SETUP = """
import os, signal, numpy as np, oarlock as ol
ol.set_num_threads(3)
weights = [np.zeros((300, 400)) for _ in range(5)]
pairs = [(w, np.ones((300, 400))) for w in weights]
optimizer = ol.optimizer.SGD(1.0, weights)
optimizer.apply_gradients(pairs)
"""


def test_a_forked_child_steps():
    program = """
if os.fork():
    assert os.wait()[1] == 0
optimizer.apply_gradients(pairs)
print(np.unique(weights))
"""
    assert python("-W", "ignore", "-c", SETUP + program).split() == ["[-2.]"] * 2


def test_a_child_forked_during_another_threads_step_raises_and_does_not_hang():
    program = """
import threading
inside, forked = threading.Event(), threading.Event()
class Slow:
    def __array__(self, dtype=None, copy=None):
        inside.set(), forked.wait()
        return pairs[0][1]
threading.Thread(target=optimizer.apply_gradients, args=([(weights[0], Slow())],)).start()
inside.wait()
if os.fork():
    assert os.wait()[1] == 0
    forked.set()
signal.alarm(20)
try:
    print(optimizer.state_dict()["state"]["0"]["step"])
except RuntimeError as error:
    print("forked" in str(error))
"""
    assert python("-W", "ignore", "-c", SETUP + program).split() == ["True", "2"]


def test_an_interrupt_leaves_whole_steps():
    program = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
for attempt in range(100):
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-3 + attempt * 1e-5)
        while True:
            optimizer.apply_gradients(pairs)
    except KeyboardInterrupt:
        steps = {state["step"] for state in optimizer.state_dict()["state"].values()}
        assert steps == {-np.min(weights)} == {-np.max(weights)}
print(min(steps) > 1)
"""
    assert python("-c", SETUP + program) == "True"


def test_what_a_task_holds_is_freed_without_the_collector():
    program = (
        "import gc, weakref, numpy; from oarlock._runtime import pool; pool.set_num_threads(2); "
        "pool.for_each(2, int); gc.disable(); array = numpy.zeros(2); alive = weakref.ref(array); "
        "pool.for_each(2, array.fill); del array; print(alive())"
    )
    assert python("-c", program).strip() == "None"
