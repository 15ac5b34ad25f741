"""Reading and editing an optimizer's state, and changing its parameters in mid-run."""

import copy
import sys

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer import ASGD, LBFGS, SGD, Adagrad, Adam, AdamW, Momentum, Muon
from tests.optimizer.common import (
    ELEMENT_WISE,
    assert_identical,
    each_dtype,
    each_optimizer,
    gradients_for,
    normal,
    train,
)
from tests.optimizer.staged import Distance, Factored, RowAdagrad

SHAPES = [(4, 3), (5,)]


def started(cls, dtype=np.float32, **options):
    weights = normal(SHAPES, 0, dtype)
    optimizer = cls(0.1, parameters=dict(zip("ab", weights, strict=True)), **options)
    train(optimizer, weights, range(2))
    return optimizer, weights


@each_optimizer
@pytest.mark.parametrize("how", ["write", "assign"])
def test_an_edit_has_the_effect_of_loading_an_edited_checkpoint(cls, how):
    (optimizer, weights), (twin, expected) = started(cls), started(cls)
    saved, live = twin.state_dict(), optimizer.state_of("a")
    arrays = saved["state"]["a"] | saved.get("common", {})
    assert_identical(dict(live), arrays)
    live["step"] = saved["state"]["a"]["step"] = 7
    for name in live.keys() - {"step"}:
        arrays[name] *= 0.5
        if how == "write":
            np.multiply(live[name], 0.5, out=live[name])
        else:
            live[name] = (live[name] * 0.5).tolist()
    twin.set_state_dict(saved)
    assert_identical(train(optimizer, weights, [2]), train(twin, expected, [2]))
    assert live["step"] == 8


def test_an_array_stays_live_across_steps_and_the_mapping_across_a_load():
    optimizer, weights = started(Momentum)
    state, saved = optimizer.state_of(weights[1]), optimizer.state_dict()
    velocity = state["velocity"]
    train(optimizer, weights, [2])
    assert_identical(velocity, optimizer.state_dict()["state"]["b"]["velocity"])
    optimizer.set_state_dict(saved)
    assert_identical(dict(state), saved["state"]["b"])


@each_optimizer
def test_clear_starts_one_parameter_afresh(cls):
    (optimizer, weights), (twin, others) = started(cls), started(cls)
    optimizer.state_of(weights[0]).clear()
    fresh = copy.deepcopy(weights)
    train(optimizer, weights, [2])
    assert_identical(weights[0], train(cls(0.1, parameters=fresh), fresh, [2])[0])
    assert_identical(weights[1], train(twin, others, [2])[1])


def test_state_that_is_set_before_the_first_step_is_used_and_saved():
    weight = np.zeros(2)
    optimizer, resumed = Adagrad(1.0, 0.0, [weight]), Adagrad(1.0, 0.0, [weight])
    optimizer.state_of(weight)["moment"] = 9
    resumed.set_state_dict(optimizer.state_dict())
    assert resumed.state_dict()["state"]["0"]["moment"].tolist() == [9, 9]
    for each in optimizer, resumed:
        each.apply_gradients([(weight, [4.0, 0.0])])
    assert weight.tolist() == [-1.6, 0]


def test_a_16_bit_slot_is_read_as_a_copy_that_refuses_writes():
    optimizer, _ = started(Adam, use_lowprecision_moment=True)
    state = optimizer.state_of("b")
    with pytest.raises(ValueError, match="read-only"):
        state["moment1"][0] = 1
    state["moment1"] = np.full(5, 1 + 2.0**-10)
    assert_identical(state["moment1"], np.ones(5, np.float32))
    assert optimizer.state_dict()["state"]["b"]["moment1"].dtype == ol.bfloat16


def test_one_array_assigned_to_two_slots_is_not_shared():
    (optimizer, weights), (twin, expected) = started(Adam), started(Adam)
    zeros = np.zeros(5, np.float32)
    optimizer.state_of("b").update(moment1=zeros, moment2=zeros, step=0)
    twin.state_of("b").clear()
    assert_identical(train(optimizer, weights, [2]), train(twin, expected, [2]))
    assert not zeros.any()


def test_another_parameters_state_may_serve_as_a_gradient():
    results = []
    for arrange in np.array, np.asarray:
        first, second, gradient = normal([(5,)] * 3, 0)
        optimizer = Momentum(0.1, parameters=[first, second])
        optimizer.apply_gradients([(first, gradient), (second, gradient)])
        velocity = arrange(optimizer.state_of(first)["velocity"])
        optimizer.apply_gradients([(first, gradient), (second, velocity)])
        results.append(second)
    assert_identical(*results)


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda state: state.update(moment1=np.ones(3)), ValueError, r"shape \[4, 3\], not \[3\]"),
        (lambda state: state.update(exp_avg=0), KeyError, "moment1"),
        (lambda state: state.update(moment1="one"), TypeError, "real numbers"),
        (lambda state: state.update(step=-1), ValueError, "at least 0"),
        (lambda state: state.pop("moment1"), TypeError, "keys are fixed"),
    ],
)
def test_a_wrong_edit_is_refused(edit, error, message):
    optimizer, _ = started(Adam)
    before = optimizer.state_dict()["state"]
    with pytest.raises(error, match=message):
        edit(optimizer.state_of("a"))
    assert_identical(optimizer.state_dict()["state"], before)


@pytest.mark.parametrize("stranger", ["c", np.ones(5, np.float32), 0])
def test_an_unknown_parameter_has_no_state(stranger):
    with pytest.raises(ValueError, match="not among the optimizer's parameters"):
        started(Adam)[0].state_of(stranger)


@each_optimizer
def test_a_state_dict_without_a_copy_holds_the_live_arrays(cls, tmp_path):
    optimizer, weights = started(cls, ol.bfloat16)
    live = optimizer.state_dict(copy=False)
    ol.save(live, tmp_path / "state")
    assert_identical(ol.load(tmp_path / "state")["state"], optimizer.state_dict()["state"])
    train(optimizer, weights, [2])
    live["state"]["a"]["step"] = live["state"]["b"]["step"] = 3
    assert_identical(live["state"], optimizer.state_dict()["state"])


def test_loading_a_live_state_dict_shares_nothing():
    (optimizer, weights), (twin, _) = started(Adam), started(Adam)
    twin.set_state_dict(optimizer.state_dict(copy=False))
    before = twin.state_dict()["state"]
    train(optimizer, weights, [2])
    assert_identical(twin.state_dict()["state"], before)


@each_optimizer
def test_a_group_added_late_trains_as_if_it_had_had_no_gradient(cls):
    options = {"learning_rate": 0.5, "grad_clip": ol.nn.ClipGradByNorm(0.5)}
    early, late = normal(SHAPES, 0), normal(SHAPES, 0)
    whole = cls(0.1, parameters=[{"params": early[0]}, {"params": early[1], **options}])
    grown = cls(0.1, parameters=late[:1])
    train(whole, early[:1])
    train(grown, late[:1])
    grown.add_param_group({"params": late[1], **options})
    assert_identical(train(grown, late, [3, 4]), train(whole, early, [3, 4]))
    assert_identical(grown.state_dict()["state"], whole.state_dict()["state"])


@pytest.mark.parametrize(
    ("group", "error", "message"),
    [
        (lambda weights: [np.ones(2)], TypeError, "group must be a dict"),
        (lambda weights: {"params": [np.ones(2), weights[0]]}, ValueError, "in another group"),
        (lambda weights: {"params": weights[0][1:]}, ValueError, "overlaps another"),
        (lambda weights: {"params": {"a": np.ones(2)}}, ValueError, "two parameters are named"),
        (lambda weights: {"params": np.ones(2), "lr": 1}, ValueError, "multiplier"),
        (lambda weights: {"params": [np.ones(2), np.ones(2, int)]}, TypeError, "must be float"),
    ],
)
def test_a_refused_group_changes_nothing(group, error, message):
    (optimizer, weights), (twin, expected) = started(Adam), started(Adam)
    with pytest.raises(error, match=message):
        optimizer.add_param_group(group(weights))
    assert_identical(train(optimizer, weights, [2]), train(twin, expected, [2]))
    assert list(optimizer.state_dict()["state"]) == ["a", "b"]


ROWWISE = [(cls, {}) for cls in [*ELEMENT_WISE, RowAdagrad]] + [(ASGD, {"batch_num": 3})]


@pytest.mark.parametrize(("cls", "options"), ROWWISE)
@each_dtype
def test_rows_that_are_kept_go_on_as_if_nothing_had_happened(cls, options, dtype):
    (optimizer, (old, _)), (twin, (whole, _)) = (started(cls, dtype, **options) for _ in range(2))
    rows = [3, 0, 0]
    new = old[rows]
    optimizer.replace_parameter(old, new, rows=rows)
    for step in 2, 3:
        (gradient,) = gradients_for([whole], step)
        twin.apply_gradients([(whole, gradient)])
        optimizer.apply_gradients([(new, gradient[rows])])
    assert_identical(new, whole[rows])


def test_a_new_row_starts_from_the_initial_values_and_its_own_weights():
    optimizer, (old, _) = started(Distance, ol.bfloat16)
    before, new = optimizer.state_dict(), np.stack([old[2], np.full(3, 7, ol.bfloat16)])
    optimizer.replace_parameter("a", new, rows=[2, -1])
    after = optimizer.state_dict()
    for name, fresh in ("start", 7), ("master_low", 0):
        assert after["state"]["a"][name].tolist() == [
            before["state"]["a"][name][2].tolist(),
            [fresh] * 3,
        ]
    assert after["state"]["a"]["own"] == before["state"]["a"]["own"]
    assert_identical(after["common"], before["common"])


def test_a_mask_prunes_the_state_of_rows_and_keeps_that_of_columns():
    optimizer, (old, _) = started(Factored)
    before, keep = optimizer.state_dict()["state"]["a"], np.array([True, False, False, True])
    optimizer.replace_parameter(old, new := old[keep], rows=keep)
    assert_identical(dict(optimizer.state_of(new)), before | {"rows": before["rows"][keep]})


def test_a_parameter_may_be_replaced_by_one_of_another_type_and_layout():
    (optimizer, weights), (twin, expected) = started(Muon, np.float64), started(Muon, np.float64)
    new = ol.Parameter(np.asfortranarray(weights[0]))
    optimizer.replace_parameter(weights[0], new)
    gradients = gradients_for(weights, 2)
    optimizer.apply_gradients(zip([new, weights[1]], gradients, strict=True))
    assert_identical(new.numpy(), train(twin, expected, [2])[0])
    with pytest.raises(ValueError, match="not among"):
        optimizer.apply_gradients([(weights[0], gradients[0])])


@pytest.mark.parametrize(
    ("new", "rows", "message"),
    [
        (lambda weights: np.ones((2, 3)), None, "pass rows"),
        (lambda weights: np.ones((2, 2)), [0, 1], "only in their first axis"),
        (lambda weights: np.ones((2, 3)), [0], "each of the 2 rows"),
        (lambda weights: np.ones((2, 3)), [0, 4], "from -1 to 3, but one is 4"),
        (lambda weights: np.ones((2, 3)), [0, -2], "one is -2"),
        (lambda weights: weights[1], None, "already"),
        (lambda weights: weights[1][None, :3], [0], "overlaps another"),
    ],
)
def test_a_refused_replacement_changes_nothing(new, rows, message):
    (optimizer, weights), (twin, expected) = started(Adam), started(Adam)
    with pytest.raises(ValueError, match=message):
        optimizer.replace_parameter("a", new(weights), rows=rows)
    assert_identical(train(optimizer, weights, [2]), train(twin, expected, [2]))


def test_lbfgs_goes_on_to_the_minimum_after_its_parameters_change():
    first, second = ol.Parameter(np.array([3.0, -1.0])), ol.Parameter(np.array([2.0]))
    optimizer = LBFGS(line_search_fn="strong_wolfe", parameters=[first])

    def closure():
        loss = ((first - 1) ** 2).sum() + ((second + 1) ** 2).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    optimizer.add_param_group({"params": second})
    optimizer.step(closure)
    old, first = first, ol.Parameter(np.array([5.0, 1.0, 0.0]))
    optimizer.replace_parameter(old, first, rows=[-1, 1, -1])
    optimizer.step(closure)
    np.testing.assert_allclose([*first.tolist(), *second.tolist()], [1, 1, 1, -1], atol=1e-6)
    with pytest.raises(TypeError, match="one history"):
        optimizer.state_of(first)


def python_events(action):
    """Count the lines and calls of Python that an action runs."""
    events = []

    def trace(frame, event, argument):
        events.append(event)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return len(events)


@pytest.mark.parametrize(
    "action",
    [
        lambda optimizer, weight: None,
        lambda optimizer, weight: setattr(weight, "learning_rate", 0.5),
        lambda optimizer, weight: optimizer.state_of(weight).clear(),
        lambda optimizer, weight: optimizer.replace_parameter(weight, weight, rows=[1, 0]),
        lambda optimizer, weight: optimizer.add_param_group({"params": ol.Parameter([1.0])}),
    ],
    ids=["step", "setting", "clear", "replace", "add"],
)
def test_work_on_one_parameter_does_not_grow_with_the_others(action):
    def events(count):
        weights, gradient = [ol.Parameter([1.0, 2.0]) for _ in range(count)], np.ones(2, "f4")
        optimizer = AdamW(parameters=weights)
        optimizer.apply_gradients([(weight, gradient) for weight in weights])

        def change_and_step():
            action(optimizer, weights[2])
            optimizer.apply_gradients([(weights[2], gradient)])

        return python_events(change_and_step)

    events(5)
    assert events(500) < 1.5 * events(5)


def test_the_order_of_the_pairs_changes_no_bit_of_a_global_norm():
    results = []
    for order in range(40), range(39, -1, -1):
        weights, gradients = normal([(7,)] * 40, 0, np.float64), normal([(7,)] * 40, 1, np.float64)
        optimizer = SGD(0.1, weights, grad_clip=ol.nn.ClipGradByGlobalNorm(1.0))
        optimizer.apply_gradients([(weights[at], gradients[at]) for at in order])
        results.append(weights)
    assert_identical(*results)


@pytest.mark.parametrize(("steps", "count"), [(2, 0), (0, 5)])
def test_a_checkpoint_resumes_after_only_the_step_count_was_set(steps, count):
    weights = normal(SHAPES, 0, ol.bfloat16)
    optimizer = Adam(0.1, parameters=weights)
    train(optimizer, weights, range(steps))
    optimizer.state_of("0")["step"] = count
    others = copy.deepcopy(weights)
    resumed = Adam(0.1, parameters=others)
    resumed.set_state_dict(optimizer.state_dict())
    assert_identical(train(resumed, others, [2, 3]), train(optimizer, weights, [2, 3]))


def test_a_slot_per_optimizer_outlasts_clearing_every_parameter():
    optimizer, _ = started(Distance)
    before = optimizer.state_dict()["common"]
    for name in "ab":
        optimizer.state_of(name).clear()
    assert_identical(optimizer.state_dict()["common"], before)


def test_a_refused_first_step_leaves_no_copy_of_the_weights_behind():
    weights, expected = normal(SHAPES, 0), normal(SHAPES, 1)
    optimizer, twin = Distance(0.1, weights), Distance(0.1, expected)
    with pytest.raises(ValueError, match="does not fit"):
        optimizer.apply_gradients([(weight, np.ones((4, 3))) for weight in weights])
    assert optimizer.state_dict() == twin.state_dict()
    for weight, values in zip(weights, expected, strict=True):
        weight[...] = values
    assert_identical(train(optimizer, weights), train(twin, expected))


def test_a_copy_that_has_not_stepped_can_have_its_rows_replaced():
    weight = np.ones(2)
    optimizer, weight = copy.deepcopy((Momentum(1.0, parameters=[weight]), weight))
    optimizer.replace_parameter(weight, weight, rows=[1, 0])
    optimizer.apply_gradients([(weight, [1.0, 2.0])])
    assert weight.tolist() == [0, -1]
