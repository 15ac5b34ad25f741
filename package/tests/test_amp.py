"""GradScaler."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.amp import GradScaler
from tests.optimizer.common import assert_identical, each_optimizer, gradients_for, normal, trained


def sgd(dtype=np.float32):
    weight = ol.Parameter(np.ones(1, dtype))
    return weight, ol.optimizer.SGD(0.25, parameters=[weight])


def scales(scaler, gradients, pair=None):
    """Take a step with each gradient, and return the scale after each."""
    (weight, optimizer), seen = pair or sgd(), []
    for gradient in gradients:
        weight.grad = scaler.scale(np.array([gradient], np.float32))
        scaler.step(optimizer)
        scaler.update()
        seen.append(scaler.state_dict()["scale"])
    return seen


@each_optimizer
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_scaled_run_with_overflows_equals_the_plain_one(cls, by_hand):
    shapes, options = [(5, 7), (33,)], {"grad_clip": ol.nn.ClipGradByGlobalNorm(1.0)}
    weights, scaler = normal(shapes, 0), GradScaler()
    parameters = [ol.Parameter(weight) for weight in weights]
    optimizer = cls(0.01, parameters=parameters, **options)
    for step, spoiler in [(0, np.inf), (0, 0), (1, 0), (2, np.nan), (2, 0)]:
        gradients = gradients_for(weights, step)
        gradients[1][-1] += spoiler
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = scaler.scale(gradient)
        if by_hand:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert_identical(weights, trained(cls, normal(shapes, 0), **options))
    assert (optimizer.skipped_steps, scaler.state_dict()["scale"]) == (2, 2**14)


def test_the_scale_follows_runs_of_good_and_skipped_steps():
    scaler, bad = GradScaler(True, 64, 4, 0.5, 3, 2), np.inf
    seen = scales(scaler, [1, 1, bad, 1, 1, 1, bad, bad, bad, bad])
    assert seen == [64, 64, 64, 64, 64, 256, 256, 128, 128, 64]
    fixed = GradScaler(True, 64, incr_every_n_steps=1, use_dynamic_loss_scaling=False)
    assert scales(fixed, [1, bad]) == [64, 64]


def test_after_200_overflows_a_good_step_is_right():
    scaler, pair = GradScaler(), sgd()
    with pytest.warns(RuntimeWarning, match="smallest loss scale"):
        assert scales(scaler, [np.inf] * 200, pair)[-1] == 1
    scales(scaler, [2.0], pair)
    assert pair[0].tolist() == [0.5]


def test_the_scale_stays_finite_when_nothing_overflows():
    assert scales(GradScaler(incr_every_n_steps=1), [0.0] * 200)[-1] == 2.0**64


@pytest.mark.parametrize(("enable", "expected"), [(False, 0.0), (True, -(2.0**-10))])
def test_it_saves_a_gradient_that_float16_would_lose(enable, expected):
    weight, scaler = ol.Parameter(np.zeros(1, np.float16)), GradScaler(enable)
    scaled = scaler.scale(weight.astype("float32").sum() * 2.0**-30)
    scaled.backward()
    scaler.minimize(ol.optimizer.SGD(2.0**20, parameters=[weight]), scaled)
    assert weight.tolist() == [expected]


def test_unscaling_widens_and_leaves_the_given_arrays_alone():
    dense, sparse = (ol.Parameter(np.zeros((2, 1), np.float16)) for _ in range(2))
    given = np.full((2, 1), 2.0**-14, np.float16)
    dense.grad, sparse.grad = given, ol.SparseRows([1, 1], given)
    scaler = GradScaler()
    assert scaler.scale(2.0**-30) == 2.0**-14
    scaler.unscale_(ol.optimizer.SGD(parameters=[dense, sparse]))
    assert dense.grad.tolist() == sparse.grad.values.tolist() == [[2.0**-30]] * 2
    assert (given == 2.0**-14).all()


def test_clipping_by_hand_does_not_hide_an_overflow():
    (weight, optimizer), scaler = sgd(), GradScaler()
    weight.grad = [np.inf]
    scaler.unscale_(optimizer)
    weight.grad = np.clip(weight.grad.numpy(), -1, 1)
    scaler.step(optimizer)
    assert (weight.tolist(), optimizer.skipped_steps) == ([1.0], 1)


def test_two_optimizers_skip_apart_and_share_one_scale():
    (good, first), (bad, second), scaler = sgd(), sgd(), GradScaler(init_loss_scaling=4)
    good.grad, bad.grad = [scaler.scale(1.0)], [np.nan]
    scaler.step(second)
    scaler.step(first)
    scaler.update()
    assert (good.tolist(), bad.tolist(), scaler.scale(1.0)) == ([0.75], [1.0], 2)


def test_a_steps_outcome_is_not_read_before_the_scale_is_needed():
    reads = []

    class Outcome:
        def __bool__(self):
            reads.append(self)
            return True

    class Waiting(ol.optimizer.SGD):
        def _update(self, gradients, unscale):
            return Outcome()

    scaler = GradScaler(init_loss_scaling=4)
    scaler.step(Waiting())
    scaler.update()
    assert not reads
    assert scaler.scale(1.0) == 2


def test_it_resumes_through_a_file(tmp_path):
    first, second = GradScaler(True, 8, 3, incr_every_n_steps=3), GradScaler()
    scales(first, [1, 1])
    ol.save(first.state_dict(), tmp_path / "scaler")
    second.load_state_dict(ol.load(tmp_path / "scaler"))
    with pytest.raises(ValueError, match="scale"):
        second.set_state_dict(first.state_dict() | {"scale": np.nan})
    assert scales(second, [1]) == [24]


@pytest.mark.parametrize("calls", ["step step", "unscale_ unscale_", "step unscale_"])
def test_calls_out_of_order_are_refused(calls):
    (weight, optimizer), scaler = sgd(), GradScaler()
    weight.grad = [scaler.scale(1.0)]
    first, second = (getattr(scaler, name) for name in calls.split())
    first(optimizer)
    with pytest.raises(RuntimeError, match="update"):
        second(optimizer)


def test_minimize_refuses_a_loss_that_had_no_backward_pass():
    weight, optimizer = sgd()
    with pytest.raises(RuntimeError, match="backward"):
        GradScaler().minimize(optimizer, weight.sum())


@pytest.mark.parametrize(
    "options", [{"init_loss_scaling": 0}, {"incr_ratio": 1}, {"decr_ratio": 1}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GradScaler(**options)


def test_an_update_between_two_optimizers_does_not_change_what_their_gradients_carry():
    (first, one), (second, other) = sgd(), sgd()
    scaler = GradScaler(init_loss_scaling=8, incr_every_n_steps=1)
    scaler.scale(4 * (first + second).sum()).backward()
    for optimizer in one, other:
        scaler.step(optimizer)
        scaler.update()
    assert (first.item(), second.item(), scaler.state_dict()["scale"]) == (0, 0, 32)


def gather(scaler, pairs, steps):
    """Step the first optimizer after every backward pass, and the second only at ``steps``."""
    for step in range(max(steps) + 1):
        scaler.scale(sum(weight.sum() for weight, _ in pairs)).backward()
        for _, optimizer in pairs if step in steps else pairs[:1]:
            scaler.step(optimizer)
            optimizer.clear_grad()
        scaler.update()


def test_gradients_that_gather_while_the_scale_changes_are_brought_to_it():
    gather(GradScaler(incr_every_n_steps=1), pairs := [sgd(), sgd()], steps=[0, 3])
    assert [weight.item() for weight, _ in pairs] == [0, 0]


def test_they_are_refused_if_the_scaler_had_not_met_their_optimizer():
    pairs = [sgd(), sgd()]
    with pytest.raises(RuntimeError, match="from 65536 to 262144"):
        gather(GradScaler(incr_every_n_steps=1), pairs, steps=[2])
    assert pairs[1][0].item() == 1


@pytest.mark.parametrize("call", ["step", "unscale_", "minimize"])
@pytest.mark.parametrize("history", ["none", "earlier step", "unused", "another's", "mixed"])
def test_gradients_that_were_not_scaled_are_refused(call, history):
    (weight, optimizer), scaler = sgd(), GradScaler(init_loss_scaling=1024)
    if history == "earlier step":
        scales(scaler, [0.0], (weight, optimizer))
    loss = weight.sum()
    if history == "unused":
        scaler.scale(loss)
    if history == "another's":
        scaler.scale(sgd()[0].sum()).backward()
    if history == "mixed":
        scaler.scale(0 * weight.sum()).backward()
    loss.backward()
    with pytest.raises(RuntimeError, match="not scaled"):
        getattr(scaler, call)(optimizer, *[loss] * (call == "minimize"))
    assert (weight.item(), weight.grad.item()) == (1, 1)


def test_gradients_are_not_unscaled_twice():
    (weight, optimizer), scaler = sgd(), GradScaler()
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    scaler.update()
    with pytest.raises(RuntimeError, match="used already"):
        scaler.step(optimizer)


def test_loading_a_state_does_not_change_what_waiting_gradients_carry():
    (weight, optimizer), scaler = sgd(), GradScaler()
    scaler.scale(weight.sum()).backward()
    scaler.set_state_dict(GradScaler(init_loss_scaling=2).state_dict())
    scaler.step(optimizer)
    assert weight.item() == 0.75


def test_a_generator_that_clears_what_the_critics_steps_left_is_not_refused():
    (critic, often), (generator, rarely) = sgd(), sgd()
    scaler = GradScaler(incr_every_n_steps=1)
    for optimizer in often, often, often, rarely:
        scaled = scaler.scale((critic + generator).sum())
        optimizer.clear_grad()
        scaled.backward()
        scaler.step(optimizer)
        scaler.update()
    assert (critic.item(), generator.item()) == (0.25, 0.75)


@pytest.mark.parametrize("how", ["copied", "split"])
def test_scaled_gradients_may_reach_a_parameter_by_hand(how):
    (weight, optimizer), scaler, stage = sgd(), GradScaler(), ol.Parameter([1.0])
    scaler.scale(stage.sum()).backward()
    if how == "copied":
        weight.grad = stage.grad
    else:
        (weight * 1).backward(stage.grad)
    scaler.step(optimizer)
    assert weight.item() == 0.75


def test_a_loss_carries_the_scale_that_it_was_multiplied_by():
    (weight, optimizer), scaler = sgd(), GradScaler(incr_every_n_steps=1)
    early = scaler.scale(weight.sum())
    scales(scaler, [1.0, 1.0])
    early.backward()
    scaler.step(optimizer)
    assert weight.item() == 0.75


def test_a_backward_pass_after_unscaling_is_refused():
    (weight, optimizer), scaler = sgd(), GradScaler()
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    scaler.scale(weight.sum()).backward()
    with pytest.raises(RuntimeError, match="after unscale_"):
        scaler.step(optimizer)


def test_a_shared_gradient_is_not_unscaled_twice():
    (weight, optimizer), scaler = sgd(), GradScaler()
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="shares with another"):
        scaler.step(ol.optimizer.SGD(0.25, [weight]))
