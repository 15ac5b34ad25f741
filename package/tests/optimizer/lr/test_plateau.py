"""ReduceOnPlateau, the scheduler that follows a metric."""

import io
import math

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer.lr import ReduceOnPlateau
from oarlock.tensor import Tensor
from tests.optimizer.lr.reference import METRICS, PLATEAUS, fed
from tests.optimizer.recorded import recordings


@pytest.mark.parametrize("name", PLATEAUS)
def test_it_follows_paddle(name):
    paddles = recordings("schedulers")[name].tolist()
    assert fed(ReduceOnPlateau(*PLATEAUS[name]), METRICS) == paddles


def test_each_recorded_case_cuts_in_its_own_way():
    curves = {tuple(recordings("schedulers")[name]) for name in PLATEAUS}
    assert len(curves) == len(PLATEAUS)
    assert all(curve[-1] < curve[0] for curve in curves)


@pytest.mark.parametrize("name", PLATEAUS)
def test_a_resume_at_any_epoch_continues_the_curve(name):
    running = ReduceOnPlateau(*PLATEAUS[name])
    rates = fed(ReduceOnPlateau(*PLATEAUS[name]), METRICS)
    for epoch, metric in enumerate(METRICS):
        file, resumed = io.BytesIO(), ReduceOnPlateau(*PLATEAUS[name])
        ol.save(running.state_dict(), file)
        resumed.set_state_dict(ol.load(io.BytesIO(file.getvalue())))
        assert fed(resumed, METRICS[epoch:]) == rates[epoch:]
        running.step(metric)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("metric", [-1.0, 0.0, 1.0])
def test_a_flat_metric_of_any_sign_is_a_plateau(mode, metric):
    assert fed(ReduceOnPlateau(1.0, mode, 0.5, patience=1), [metric] * 3) == [1.0, 1.0, 0.5]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_diverged_epoch_is_bad_and_never_the_best(bad):
    scheduler = ReduceOnPlateau(1.0, factor=0.5, patience=0)
    assert fed(scheduler, [bad, 2.0, bad, 1.0]) == [0.5, 0.5, 0.25, 0.25]


def test_a_floor_above_the_rate_does_not_raise_it():
    assert fed(ReduceOnPlateau(0.1, patience=0, min_lr=0.5), [1, 1]) == [0.1, 0.1]


class LossWithGraph:
    """As PyTorch's is: it gives its number, but refuses to become an array."""

    shape = ()

    def __init__(self, value):
        self.item = lambda: value

    def __array__(self, *args, **options):
        raise RuntimeError("detach it first")


@pytest.mark.parametrize(
    "kind",
    [
        int,
        np.float32,
        np.float64,
        ol.bfloat16.type,
        lambda x: np.array([[x]]),
        Tensor,
        LossWithGraph,
    ],
)
def test_a_metric_may_be_any_single_number(kind):
    scheduler = ReduceOnPlateau(1.0, factor=0.5, patience=0)
    assert fed(scheduler, map(kind, [3.0, 2.0, 2.0])) == [1.0, 1.0, 0.5]
    assert type(scheduler.state_dict()["best"]) is float


@pytest.mark.parametrize("metric", [None, "1", [1.0], np.ones(2)])
def test_any_other_metric_is_refused_and_not_counted(metric):
    scheduler = ReduceOnPlateau(1.0)
    before = scheduler.state_dict()
    with pytest.raises((TypeError, ValueError), match="metrics must be"):
        scheduler.step(metric)
    assert scheduler.state_dict() == before


@pytest.mark.parametrize("change", [{"best": math.nan}, {"num_bad_epochs": -1}])
def test_an_impossible_state_is_refused(change):
    scheduler = ReduceOnPlateau(1.0)
    with pytest.raises(ValueError, match=next(iter(change))):
        scheduler.set_state_dict(scheduler.state_dict() | {"last_lr": 0.5} | change)
    assert scheduler() == 1.0


def test_verbose_reports_only_cuts(capsys):
    fed(ReduceOnPlateau(1.0, patience=0, verbose=True), [2, 1, 1])
    assert capsys.readouterr().out == "Epoch 3: ReduceOnPlateau gives the rate 0.1\n"


def test_a_metric_may_have_item_and_no_shape():
    class Loss:
        def item(self):
            return 2.5

    scheduler = ReduceOnPlateau(0.1)
    scheduler.step(Loss())
    assert scheduler.best == 2.5
