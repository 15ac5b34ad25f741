"""Every scheduler follows its curve, however an epoch is reached."""

import copy
import io
import math

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import lr
from tests.optimizer.lr.reference import CASES, EPOCHS, stepped
from tests.optimizer.recorded import recordings

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=1e-15)


def test_every_scheduler_has_a_case():
    covered = {case.id.split("-")[0] for case in CASES}
    assert set(lr.__all__) - covered == {"LRScheduler", "ReduceOnPlateau"}


@each_case
def test_stepping_follows_the_reference(case):
    rates = stepped(case.build(lr))
    assert_close(rates, case.curve)
    assert {type(rate) for rate in rates} == {float}


@each_case
def test_stepping_follows_paddle(case):
    paddles = recordings("schedulers")[case.id]
    assert_close(stepped(case.build(lr), len(paddles)), paddles)


@each_case
def test_jumping_in_any_order_gives_the_same_rates(case):
    rates, scheduler = stepped(case.build(lr)), case.build(lr)
    for epoch in np.random.default_rng(0).integers(EPOCHS - 1, size=80):
        scheduler.step(epoch)
        assert scheduler.get_lr() == rates[epoch]
        assert stepped(scheduler, 2) == rates[epoch : epoch + 2]


@each_case
def test_last_epoch_starts_further_along_the_same_curve(case):
    rates = stepped(case.build(lr))
    for epoch in range(EPOCHS):
        assert stepped(case.build(lr, last_epoch=epoch - 1), EPOCHS - epoch) == rates[epoch:]


@each_case
def test_a_resume_or_a_copy_at_any_epoch_continues_the_curve(case):
    rates, running, resumed = stepped(case.build(lr)), case.build(lr), case.build(lr)
    for epoch in range(EPOCHS):
        file = io.BytesIO()
        ol.save(running.state_dict(), file)
        # From the second pass on, this also winds back a scheduler that has run further.
        resumed.set_state_dict(ol.load(io.BytesIO(file.getvalue())))
        assert stepped(resumed, EPOCHS - epoch) == rates[epoch:]
        assert stepped(copy.deepcopy(running), EPOCHS - epoch) == rates[epoch:]
        running.step()


@each_case
def test_far_past_its_end_the_rate_stays_in_range(case):
    scheduler = case.build(lr)
    for epoch in (
        10**3,
        10**4 + 0.5,
        10**5 if "roduct" in case.id or "Multipl" in case.id else 10**15,
    ):
        scheduler.step(epoch)
        assert 0 <= scheduler() <= max(case.curve) * (1 + 1e-13)


def test_warm_restarts_resume_in_the_middle_of_a_longer_cycle():
    first, second = (lr.CosineAnnealingWarmRestarts(0.1, T_0=3, T_mult=2) for _ in range(2))
    stepped(first, 6)
    second.set_state_dict(first.state_dict())
    assert stepped(second, 4) == pytest.approx([0.075, 0.05, 0.025, 0.0067], abs=5e-6)


def test_cosine_from_last_epoch_is_halfway_down():
    assert_close(lr.CosineAnnealingDecay(0.1, T_max=10, last_epoch=4)(), 0.05)


@pytest.mark.parametrize("factor", [2, 3, 10])
def test_every_restart_falls_on_its_exact_epoch(factor):
    scheduler = lr.CosineAnnealingWarmRestarts(1.0, T_0=1, T_mult=factor)
    for cycles in range(2, 16):
        restart = (factor**cycles - 1) // (factor - 1)
        scheduler.step(restart - 1)
        assert stepped(scheduler, 2)[0] < 0.51
        assert scheduler() == 1


@pytest.mark.parametrize(
    ("scheduler", "end", "final"),
    [
        (lr.CosineAnnealingDecay(0.3, 7), 7, 0.0),
        (lr.CosineAnnealingDecay(0.3, 7, 1e-7), 7, 1e-7),
        (lr.PolynomialDecay(0.3, 7, 1e-7, 0.5), 7, 1e-7),
        (lr.LinearLR(0.3, 7, 1.0, 0.0), 7, 0.0),
        (lr.OneCycleLR(0.3, 7, end_learning_rate=0.0, anneal_strategy="linear"), 6, 0.0),
    ],
)
def test_the_final_rate_is_reached_exactly(scheduler, end, final):
    scheduler.step(end)
    assert scheduler() == final


@pytest.mark.parametrize("steps", [1, 2, 3, 10])
@pytest.mark.parametrize(
    ("share", "three_phase"),
    [(0, False), (0.1, False), (0.5, False), (1, False), (0, True), (0.1, True), (0.49, True)],
)
def test_one_cycle_survives_phases_with_no_room(steps, share, three_phase):
    scheduler = lr.OneCycleLR(1.0, steps, 10, 0.01, share, three_phase=three_phase)
    rates = stepped(scheduler, steps + 2)
    assert all(0.01 <= rate <= 1 for rate in rates)
    assert rates[steps:] == [0.01, 0.01]


def test_a_fractional_epoch_lies_on_the_curve():
    scheduler = lr.CosineAnnealingWarmRestarts(1.0, T_0=1, T_mult=2)
    scheduler.step(1.5)
    assert_close(scheduler(), math.cos(math.pi / 8) ** 2)


def test_a_repeated_milestone_counts_twice():
    assert stepped(lr.MultiStepDecay(1.0, [1, 1], 0.5), 2) == [1.0, 0.25]


def test_a_product_costs_one_call_for_each_step():
    calls = []
    stepped(lr.MultiplicativeDecay(1.0, lambda epoch: calls.append(epoch) or 0.99), 100)
    assert calls == list(range(1, 100))


@pytest.mark.parametrize(
    ("cls", "end"), [(lr.PolynomialDecay, "end_lr"), (lr.OneCycleLR, "end_learning_rate")]
)
def test_a_default_last_rate_above_the_peak_is_refused_and_a_given_one_is_obeyed(cls, end):
    with pytest.raises(ValueError, match=f"would rise.*pass {end}"):
        cls(5e-5, 10)
    assert cls(5e-5, 10, last_epoch=10, **{end: 0.0001})() == 0.0001
