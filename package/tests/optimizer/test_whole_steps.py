"""No signal or error shows half a step, or half a load."""

import copy
import signal

import numpy as np
import pytest

import oarlock as ol
from oarlock._runtime import signals
from oarlock.optimizer import LBFGS, Adam, Muon, lr
from oarlock.optimizer._machinery.stepper import Stepper
from oarlock.optimizer._newton_schulz import NewtonSchulz
from tests import failing
from tests.optimizer.common import assert_identical, normal, train
from tests.processes import python


@pytest.fixture
def handle():
    """Give a function that installs a handler until the test ends."""
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


def muon():
    weights = normal([(5,), *((rows, 3) for rows in range(2, 22))], 0)  # no two share a call
    optimizer = Muon(0.01, weights)
    train(optimizer, weights, [0])
    return optimizer, weights


def snapshot(optimizer, weights):
    return copy.deepcopy([optimizer.state_dict(), weights])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM])
def test_a_handler_that_saves_while_muon_steps_sees_a_whole_step(number, handle, monkeypatch):
    (optimizer, weights), seen = muon(), []
    handle(number, lambda *_: seen.append(snapshot(optimizer, weights)))
    failing.at_call(monkeypatch, NewtonSchulz, "__call__", 10, number)
    train(optimizer, weights, [1])
    assert_identical(seen, [snapshot(optimizer, weights)])


@pytest.mark.parametrize("call", [1, 2, 20])
def test_muon_changes_nothing_if_a_matrix_runs_out_of_memory(call, monkeypatch):
    (optimizer, weights), (twin, expected) = muon(), muon()
    failing.at_call(monkeypatch, NewtonSchulz, "__call__", call, MemoryError)
    with pytest.raises(MemoryError):
        train(optimizer, weights, [1])
    assert_identical(snapshot(optimizer, weights), snapshot(twin, expected))
    assert_identical(train(optimizer, weights, [1]), train(twin, expected, [1]))


def test_ctrl_c_inside_set_state_dict_leaves_the_new_state(monkeypatch):
    def build(steps):
        weights, scheduler = normal([(2,)] * 3, 0), lr.ExponentialDecay(0.1, 0.5)
        optimizer = Adam(scheduler, parameters=weights)
        train(optimizer, weights, range(steps))
        scheduler.step(steps)
        return optimizer

    optimizer, state = build(1), build(3).state_dict()
    # By then the scheduler has been loaded, and the moments have not.
    failing.at_call(monkeypatch, Stepper, "set_states", 1, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        optimizer.set_state_dict(state)
    assert_identical(optimizer.state_dict(), state)


def test_ctrl_c_inside_a_layers_set_state_dict_leaves_the_new_weights(monkeypatch):
    layer, state = ol.nn.Linear(2, 2), {"weight": np.ones((2, 2), "f4"), "bias": np.ones(2, "f4")}
    failing.at_call(monkeypatch, ol.Tensor, "_write", 2, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        layer.set_state_dict(state)
    assert_identical(layer.state_dict(), state)


@pytest.mark.parametrize("call", range(2, 9))
def test_a_handler_that_saves_while_lbfgs_searches_sees_an_accepted_point(call, handle):
    def run(iterations, signal_at=None):
        x, calls, seen = ol.Parameter(np.array([-1.2, 1.0])), [], []
        optimizer = LBFGS(1.0, iterations, 99, line_search_fn="strong_wolfe", parameters=[x])
        if signal_at:
            handle(signal.SIGTERM, lambda *_: seen.append(x.tolist()))

        def closure():
            calls.append(None)
            if len(calls) == signal_at:
                signal.raise_signal(signal.SIGTERM)
            loss = 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
            loss.backward()
            return loss

        optimizer.step(closure)
        return seen if signal_at else x.tolist()

    (seen,) = run(10, call)
    assert seen in [[-1.2, 1.0], *(run(iterations) for iterations in range(1, 10))]


def test_a_handler_runs_at_once_inside_a_closure_and_does_not_disturb_it(handle):
    def run(signals):
        x, handled = ol.Parameter(np.array([5.0, -1.0])), []
        handle(signal.SIGALRM, lambda *_: handled.append(None))

        def closure():
            loss, before = (x**4).sum(), len(handled)
            if signals:
                signal.raise_signal(signal.SIGALRM)
                assert len(handled) == before + 1
            loss.backward()
            return loss

        LBFGS(parameters=[x]).step(closure)
        return x.tolist()

    assert run(signals=True) == run(signals=False)


def test_a_forked_child_and_a_native_handler_still_get_their_signals():
    program = """
import faulthandler, os, signal, sys
from oarlock._runtime import signals
signal.signal(signal.SIGTERM, lambda *_: print("handled", flush=True))
faulthandler.register(signal.SIGTERM, sys.stdout, chain=True)
with signals.deferred():
    if not os.fork():
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    os.wait()
signal.raise_signal(signal.SIGTERM)
"""
    printed = python("-c", program)
    assert printed.count("handled") == printed.count("most recent call first") == 2


def test_every_deferred_handler_runs_and_is_put_back_though_one_raises(handle):
    seen = []
    handle(signal.SIGTERM, handler := lambda *_: seen.append("term"))

    def interrupted():
        with signals.deferred():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGTERM)
            seen.append("body")

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert seen == ["body", "term"]
    assert signal.getsignal(signal.SIGTERM) is handler
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
