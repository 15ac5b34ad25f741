"""Arguments, state and subclassing, which all schedulers share."""

import inspect
import math
import pickle

import numpy as np
import pytest

from oarlock.optimizer import lr
from oarlock.tensor import Tensor
from tests.optimizer.lr.reference import CASES, PLATEAUS, Case, stepped

EVERY = CASES + [Case(name, arguments, []) for name, arguments in PLATEAUS.items()]


def replaced(case, convert):
    return case._replace(arguments=tuple(map(convert, case.arguments)))


@pytest.mark.parametrize("case", EVERY, ids=lambda case: case.id)
@pytest.mark.parametrize("bad", [-1, math.nan, math.inf, "1"])
def test_a_bad_value_for_any_argument_is_refused_by_name(case, bad):
    names = inspect.signature(type(case.build(lr))).parameters
    for index, name in enumerate(list(names)[: len(case.arguments)]):
        if name == "mode" and any(map(callable, case.arguments)):
            continue  # CyclicLR's scale_fn takes its place
        arguments = (*case.arguments[:index], bad, *case.arguments[index + 1 :])
        with pytest.raises((TypeError, ValueError), match=rf"^{name} must"):
            case._replace(arguments=arguments).build(lr)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
@pytest.mark.parametrize("kind", [np.array, np.float64, lambda x: Tensor(x, "float64")])
def test_numbers_of_other_types_give_the_same_floats(case, kind):
    other = replaced(case, lambda a: kind(a) if type(a) in (int, float, list) else a)
    assert repr(stepped(other.build(lr))) == repr(stepped(case.build(lr)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lr.MultiStepDecay(0.1, [5, 3]), "milestones must be in ascending order"),
        (lambda: lr.PiecewiseDecay([3], [0.1]), "values must hold 2 rates"),
        (lambda: lr.StepDecay(0.1, 0), "step_size must be at least 1"),
        (lambda: lr.StepDecay(0.1, 2.5), "step_size must be an integer"),
        (lambda: lr.StepDecay(0.1, 2, last_epoch=-2), "last_epoch must be at least -1"),
        (lambda: lr.ExponentialDecay(0.1, 1.5), "gamma must be .* below 1"),
        (lambda: lr.OneCycleLR(0.1, 9, phase_pct=0.5, three_phase=True), "below 0.5"),
        (lambda: lr.LinearWarmup(0.1, 5, 0.2, 0.1), "end_lr must be .* above 0.2"),
        (lambda: lr.LinearWarmup(lr.ReduceOnPlateau(0.1), 5, 0, 0.1), "need a metric"),
        (lambda: lr.LambdaDecay(0.1, lambda epoch: None), r"lr_lambda\(0\) must be a number"),
    ],
)
def test_arguments_that_make_no_schedule_are_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_a_float32_factor_does_not_narrow_the_rate():
    assert lr.LambdaDecay(0.1, lambda epoch: np.float32(0.5))() == 0.05


@pytest.mark.parametrize("epoch", [-1, math.nan, "2", 1, 2, 3])
def test_a_refused_step_changes_nothing(epoch):
    scheduler = lr.LambdaDecay(0.1, {0: 1, 1: -1.0, 2: math.inf}.__getitem__)
    with pytest.raises((TypeError, ValueError, KeyError)):
        scheduler.step(epoch)
    assert scheduler.state_dict() == {"kind": "LambdaDecay", "last_epoch": 0, "last_lr": 0.1}


def warmup():
    return lr.LinearWarmup(lr.ExponentialDecay(1.0, 0.5), 2, 0.0, 1.0)


@pytest.mark.parametrize(
    "change",
    [
        {"last_epoch": -1},
        {"last_lr": math.nan},
        {"best": 0.0},
        {"LinearWarmup_LR": {"last_epoch": 1}},
        {"LinearWarmup_LR": None},
    ],
)
def test_a_refused_state_changes_nothing(change):
    ahead, scheduler = warmup(), warmup()
    ahead.step(5)
    with pytest.raises((TypeError, ValueError), match="state_dict"):
        scheduler.set_state_dict(ahead.state_dict() | change)
    assert scheduler.state_dict() == warmup().state_dict()


def test_a_scheduler_can_be_pickled():
    scheduler = lr.LinearWarmup(lr.OneCycleLR(0.5, 20), 2, 0.0, 0.02, last_epoch=4)
    assert stepped(pickle.loads(pickle.dumps(scheduler))) == stepped(scheduler)


class Halving(lr.LRScheduler):
    """A subclass that builds on its last rate and has state of its own."""

    def __init__(self):
        self.seen = []
        super().__init__(2.0)

    def get_lr(self):
        self.seen.append(self.last_epoch)
        return np.float32(self.last_lr / 2)

    def state_keys(self):
        super().state_keys()
        self.keys.append("seen")


def test_a_subclass_sees_each_epoch_once_even_after_a_warm_up():
    scheduler = lr.LinearWarmup(Halving(), 2, 0.0, 1.0)
    assert repr(stepped(scheduler, 5)) == "[0.0, 0.5, 1.0, 0.5, 0.25]"


def test_a_subclasss_state_is_copied_both_ways():
    first, second = Halving(), Halving()
    first.step()
    state = first.state_dict()
    first.step()
    second.set_state_dict(state)
    second.step()
    assert state.items() > {"last_epoch": 1, "last_lr": 0.5, "seen": [0, 1]}.items()
    assert second.state_dict() == first.state_dict()


def test_the_base_class_asks_for_get_lr():
    with pytest.raises(NotImplementedError, match="override get_lr"):
        lr.LRScheduler()


def test_verbose_reports_each_epoch(capsys):
    lr.StepDecay(0.5, 1, verbose=True).step()
    assert capsys.readouterr().out.splitlines() == [
        "Epoch 0: StepDecay gives the rate 0.5",
        "Epoch 1: StepDecay gives the rate 0.05",
    ]
