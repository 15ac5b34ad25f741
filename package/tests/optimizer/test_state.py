"""State dicts, the learning rate, and ``minimize``."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import SGD, Adam, AdamW, Momentum
from oarlock.optimizer.lr import StepDecay
from tests.optimizer.common import assert_identical, each_optimizer, normal, train


def stepped(cls=Adam, dtype=np.float32, **options):
    weights = normal([(3, 2), (3, 2)], 0, dtype)
    optimizer = cls(0.1, parameters=dict(zip("ab", weights, strict=True)), **options)
    return optimizer, train(optimizer, weights)


def test_a_second_model_in_one_process_continues_identically():
    def build():
        model = ol.nn.Sequential(ol.nn.Linear(2, 3), ol.nn.ReLU(), ol.nn.Linear(3, 1))
        return model, Adam(0.1, parameters=model.parameters())

    def step(model, optimizer):
        optimizer.minimize(model(ol.ones([4, 2])).sum())
        optimizer.clear_grad()
        return [parameter.numpy() for parameter in model.parameters()]

    first, second = build(), build()
    step(*first)
    for source, target in zip(first, second, strict=True):
        target.set_state_dict(source.state_dict())
    assert_identical(step(*second), step(*first))


def test_state_follows_names_not_order():
    optimizer, weights = stepped()
    a, b = (weight.copy() for weight in weights)
    swapped = Adam(0.1, parameters={"b": b, "a": a})
    swapped.set_state_dict(optimizer.state_dict())
    assert_identical(train(swapped, [a, b]), train(optimizer, weights))


@each_optimizer
def test_a_state_dict_shares_nothing_with_the_optimizer(cls):
    optimizer, weights = stepped(cls)
    saved, expected = optimizer.state_dict(), stepped(cls)[0].state_dict()
    train(optimizer, weights)
    optimizer.set_state_dict(saved)
    train(optimizer, weights)
    assert_identical(saved, expected)


def replaced(**changes):
    return lambda saved: saved["state"]["b"].update(changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (replaced(moment1=np.ones((2, 3))), r"must have shape \[3, 2\]"),
        (replaced(moment2_max=np.ones((3, 2))), "unexpected.*moment2_max"),
        (replaced(moment1=np.ones((3, 2), int)), "not int64"),
        (replaced(step=-1), "step"),
        (replaced(step=2**70), "step"),
        (lambda saved: saved["state"]["b"].pop("moment2"), "lacks.*moment2"),
        (lambda saved: saved["state"].pop("b"), "lacks.*'b'"),
        (lambda saved: saved.update(learning_rate=-1), "learning_rate"),
        (lambda saved: saved.update(LR_Scheduler={}), "scheduler"),
        (lambda saved: saved.clear(), "lacks.*state"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_whole(damage, message):
    optimizer, weights = stepped()
    saved = optimizer.state_dict()
    damage(saved)
    train(optimizer, weights)
    before = optimizer.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.set_state_dict(saved)
    assert_identical(optimizer.state_dict(), before)


def test_amsgrad_starts_its_maximum_from_a_plain_checkpoints_second_moment():
    saved, (optimizer, _) = stepped(AdamW)[0].state_dict(), stepped(AdamW, amsgrad=True)
    with pytest.warns(UserWarning, match="amsgrad was False and is True"):
        optimizer.set_state_dict(saved)
    assert_identical(
        optimizer.state_dict()["state"]["a"]["moment2_max"], saved["state"]["a"]["moment2"]
    )


def test_float32_moments_stay_float32_for_a_bfloat16_parameter():
    saved, (optimizer, _) = stepped()[0].state_dict(), stepped(dtype=ol.bfloat16)
    optimizer.set_state_dict(saved)
    assert_identical(
        optimizer.state_dict()["state"]["a"]["moment1"], saved["state"]["a"]["moment1"]
    )


def test_a_rate_that_was_set_is_saved():
    first, second = stepped()[0], stepped()[0]
    first.set_lr(0.01)
    second.set_state_dict(first.state_dict())
    assert second.get_lr() == 0.01


def test_the_optimizer_reads_its_scheduler_and_never_advances_it():
    w, scheduler = np.zeros(1), StepDecay(1.0, 1, 0.5)
    optimizer = SGD(scheduler, [w])
    for _ in range(2):
        optimizer.apply_gradients([(w, [1.0])])
    scheduler.step()
    optimizer.apply_gradients([(w, [1.0])])
    assert (w[0], optimizer.get_lr()) == (-2.5, 0.5)
    with pytest.raises(RuntimeError, match="scheduler"):
        optimizer.set_lr(0.1)


def test_a_moment_decays_to_zero_not_to_a_subnormal():
    w = np.zeros(1, np.float32)
    optimizer = Adam(parameters=[w])
    for step in range(1501):
        optimizer.apply_gradients([(w, np.float32([step == 0]))])
    assert optimizer.state_dict()["state"]["0"]["moment1"] == 0


@pytest.mark.parametrize("cls", [Adam, AdamW])
def test_repeated_sparse_rows_are_summed(cls):
    w = np.ones((4, 2))
    cls(0.1, parameters=[w], weight_decay=0).apply_gradients(
        [(w, ol.SparseRows([1, 1, 2], np.ones((3, 2))))]
    )
    assert w[:, 0].round(7).tolist() == [1, 0.9, 0.9, 1]


def test_minimize_does_not_repeat_a_backward_pass():
    w = ol.Parameter([1.0])
    loss = (w * 2).sum()
    loss.backward()
    operations, [(parameter, gradient)] = SGD(0.25, [w]).minimize(loss)
    assert (operations, parameter is w, gradient.item(), w.item()) == ([], True, 2, 0.5)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("argument", ["parameters", "no_grad_set"])
def test_minimize_updates_only_the_chosen_parameters(argument, by_name):
    a, b = ol.Parameter([1.0], "a"), ol.Parameter([1.0], "b")
    chosen = a if argument == "parameters" else b
    SGD(0.5, [a, b]).minimize((a * b).sum(), **{argument: [chosen.name if by_name else chosen]})
    assert (a.item(), b.item()) == (0.5, 1)


def test_an_optimizer_without_parameters_takes_them_from_minimize():
    w, optimizer = ol.Parameter([0.0]), Momentum(1.0, 0.5)
    with pytest.raises(ValueError, match="parameters="):
        optimizer.step()
    for _ in range(2):
        optimizer.minimize(w.sum(), parameters=[w])
        optimizer.clear_grad()
    assert w.item() == -2.5


def test_backward_refuses_a_weight_that_was_stepped_after_the_forward_pass():
    w = ol.Parameter([1.0])
    loss = (w * w).sum()
    SGD(0.5, [w]).apply_gradients([(w, [1.0])])
    with pytest.raises(RuntimeError):
        loss.backward()
