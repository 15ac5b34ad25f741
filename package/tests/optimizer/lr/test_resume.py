"""A scheduler's state says whose it is, and resumes on the curve of the present arguments."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import lr


def at_epoch(scheduler, epoch):
    for _ in range(epoch):
        scheduler.step()
    return scheduler


class Harmonic(lr.LRScheduler):
    def __init__(self, learning_rate, offset=1):
        self.offset = offset
        super().__init__(learning_rate)

    def get_lr(self):
        return self.base_lr / (self.last_epoch + self.offset)


class Shrinking(lr.LRScheduler):
    def get_lr(self):
        return self.last_lr * 0.5


CHANGES = {
    "peak": lambda new: lr.CosineAnnealingDecay(1e-4 if new else 0.1, 100),
    "length": lambda new: lr.PolynomialDecay(0.1, 200 if new else 100),
    "values": lambda new: lr.PiecewiseDecay([10], [1.0, 0.25 if new else 0.5]),
    "function": lambda new: lr.MultiplicativeDecay(1.0, lambda _: 0.5 if new else 0.75),
    "inner": lambda new: lr.LinearWarmup(lr.ExponentialDecay(1 + new, 0.9), 10, 0.0, 1.0),
    "warm-up": lambda new: lr.LinearWarmup(lr.ExponentialDecay(1, 0.9), 10 + 20 * new, 0.0, 1.0),
    "still warming": lambda new: lr.LinearWarmup(1.0, 100, 0.0, 1.0 + new),
    "a user's": lambda new: Harmonic(1.0, offset=1 + new),
    "a user's, from its last rate": lambda new: Shrinking(1.0 + new),
}


@pytest.mark.parametrize("make", CHANGES.values(), ids=CHANGES)
def test_it_goes_on_as_if_it_had_always_had_its_arguments(make):
    resumed, expected = make(True), at_epoch(make(True), 50)
    resumed.set_state_dict(at_epoch(make(False), 50).state_dict())
    assert resumed() == expected()
    assert at_epoch(resumed, 1)() == at_epoch(expected, 1)()


def test_so_it_does_inside_an_optimizer():
    old, new = (ol.optimizer.SGD(CHANGES["peak"](new), [ol.Parameter([0.0])]) for new in (0, 1))
    at_epoch(old._rate, 50)
    new.set_state_dict(old.state_dict())
    assert new.get_lr() == pytest.approx(5e-5, rel=1e-12)


@pytest.mark.parametrize(("options", "expected"), [({}, 0.2), ({"min_lr": 0.5}, 0.5)])
def test_a_plateau_keeps_its_cuts_under_a_new_base_rate(options, expected):
    old, new = lr.ReduceOnPlateau(1.0, patience=0), lr.ReduceOnPlateau(2.0, **options)
    old.step(1.0)
    old.step(2.0)
    new.set_state_dict(old.state_dict())
    assert new() == expected


@pytest.mark.parametrize(
    ("saver", "loader", "message"),
    [
        (lr.StepDecay(1.0, 2), lr.ExponentialDecay(1.0, 0.5), "saved by StepDecay"),
        (Harmonic(1.0), Shrinking(1.0), "saved by Harmonic"),
        (
            lr.LinearWarmup(lr.StepDecay(1.0, 2), 2, 0.0, 1.0),
            lr.LinearWarmup(lr.ExponentialDecay(1.0, 0.5), 2, 0.0, 1.0),
            "saved by StepDecay",
        ),
        (
            lr.LinearWarmup(lr.StepDecay(1.0, 2), 2, 0.0, 1.0),
            lr.LinearWarmup(lr.StepDecay(1.0, 2), 2, 0.0, 1.0).learning_rate,
            "saved by LinearWarmup",
        ),
        (lr.LambdaDecay(1.0, lambda _: 1.0), lr.LambdaDecay(1.0, lambda t: 1.0 - t), "at least 0"),
    ],
)
def test_a_state_that_does_not_belong_changes_nothing(saver, loader, message):
    before = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.set_state_dict(at_epoch(saver, 5).state_dict())
    assert loader.state_dict() == before


def test_a_plateau_refuses_a_best_metric_of_the_other_direction():
    with pytest.raises(ValueError, match="mode='max'"):
        lr.ReduceOnPlateau(1.0).set_state_dict(lr.ReduceOnPlateau(1.0, "max").state_dict())


def test_with_the_same_arguments_a_users_get_lr_is_not_called():
    resumed = Harmonic(1.0)
    resumed.get_lr = lambda: pytest.fail("it may read state that is not restored yet")
    resumed.set_state_dict(at_epoch(Harmonic(1.0), 3).state_dict())
    assert resumed() == 0.25


def test_a_subclass_may_restore_its_own_keys_afterwards_and_name_one_kind():
    class Halving(lr.LRScheduler):
        def get_lr(self):
            self.base_lr /= 2
            return self.base_lr

        def state_dict(self):
            return super().state_dict() | {"base": self.base_lr, "kind": "halves"}

        def set_state_dict(self, state_dict):
            super().set_state_dict(state_dict)
            self.base_lr = state_dict["base"]

    resumed = Halving(1.0)
    resumed.set_state_dict(at_epoch(Halving(1.0), 2).state_dict())
    assert (resumed(), at_epoch(resumed, 1)()) == (1 / 8, 1 / 16)


@pytest.mark.parametrize("make", [Shrinking, Harmonic, lr.ReduceOnPlateau])
@pytest.mark.parametrize("base", ["0.1", None, True, -0.1, float("inf"), float("nan")])
def test_a_bad_saved_base_rate_is_named_and_changes_nothing(make, base):
    scheduler = make(0.1)
    before = scheduler.state_dict()
    state = before | {"last_epoch": 3, "arguments": before["arguments"] | {"base_lr": base}}
    with pytest.raises((TypeError, ValueError), match=r"\['arguments'\]\['base_lr'\] must be"):
        scheduler.set_state_dict(state)
    assert scheduler.state_dict() == before


class Remembering(lr.LRScheduler):
    def __init__(self):
        self.recent = np.zeros(2, np.float32)
        self.span = (0, 0)
        super().__init__()

    def get_lr(self):
        self.recent = self.recent * 0.9 + 0.1
        self.span = self.span[1:] + (self.last_epoch,)  # noqa: RUF005
        return float(self.recent.sum())

    def state_keys(self):
        super().state_keys()
        self.keys += ["recent", "span"]


def test_an_array_or_a_tuple_in_the_state_resumes_as_one():
    saved, resumed = at_epoch(Remembering(), 3), Remembering()
    resumed.set_state_dict(saved.state_dict())
    assert at_epoch(resumed, 2).state_dict() == at_epoch(saved, 2).state_dict()


@pytest.mark.parametrize("options", [{}, {"mode": "exp_range", "scale_fn": abs}])
def test_a_decay_that_would_have_no_effect_is_refused(options):
    with pytest.raises(ValueError, match="exp_gamma applies only"):
        lr.CyclicLR(0.1, 0.5, 2, exp_gamma=0.9, **options)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (["a"], ["longer"]),
        ([None], [1.0, None]),
        (np.uint64([0]), np.uint64([2**63 + 1, 1])),
        ([0], [1.0]),
        ([0], [np.inf]),
        (np.float32([0]), [0.1]),
    ],
)
def test_an_array_in_the_state_keeps_its_values_and_type(first, later):
    saved, resumed = Remembering(), Remembering()
    saved.recent, resumed.recent = np.array(later), np.array(first)
    resumed.set_state_dict(saved.state_dict())
    np.testing.assert_array_equal(resumed.recent, saved.recent, strict=True)
