"""The state dicts of oarlock.paddle, to and from Paddle's own optimizers."""

import numpy as np
import paddle
import pytest

from tests.peers.paddle_runs import (
    OPTIONS,
    OURS,
    THEIRS,
    assert_close,
    groups_of,
    loss_of,
    model,
    run,
    train,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:paddle")
every_class = pytest.mark.parametrize("name", OPTIONS)


def built(library, name, network, **options):
    rate = 0.01 if name == "Rprop" else THEIRS.lr.StepDecay(0.01, 3, 0.5)
    return getattr(library, name)(rate, parameters=network.parameters(), **options)


def through_file(state, folder, **options):
    paddle.save(state, str(folder / "run.pdopt"))
    return paddle.load(str(folder / "run.pdopt"), **options)


def tensors_in(state):
    return {key: value for key, value in state.items() if key != "LR_Scheduler"}


@every_class
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_it_has_paddles_keys_shapes_dtypes_and_values(name, dtype):
    def job(library):
        network = model(dtype)
        optimizer = built(library, name, network, **OPTIONS[name])
        assert tensors_in(optimizer.state_dict()) == {}
        train(network, optimizer, 5)
        return optimizer.state_dict()

    ours, theirs = run(job, OURS), run(job, THEIRS)
    assert ours.keys() == theirs.keys()
    assert ours.get("LR_Scheduler") == theirs.get("LR_Scheduler")
    for key, tensor in tensors_in(theirs).items():
        assert (ours[key].name, ours[key].shape, ours[key].dtype) == (
            key,
            tensor.shape,
            tensor.dtype,
        )
        assert_close(ours[key].numpy(), tensor.numpy())


@every_class
@pytest.mark.parametrize("has_options", [False, True])
@pytest.mark.parametrize(("source", "target"), [(THEIRS, OURS), (OURS, THEIRS)], ids=["in", "out"])
def test_a_saved_run_moves_both_ways(name, source, target, has_options, tmp_path):
    options = OPTIONS[name] if has_options else {}
    network = model()
    with paddle.utils.unique_name.guard():
        optimizer = built(source, name, network, **options)
        train(network, optimizer, 5)
    state = through_file(optimizer.state_dict(), tmp_path)
    other_network = model(rename=target is OURS)
    other_network.set_state_dict(network.state_dict())
    with paddle.utils.unique_name.guard():
        other = built(target, name, other_network, **options)
        other.set_state_dict(state)
        assert_close(train(other_network, other, 5), train(network, optimizer, 5))


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        *((name, "float32", {}) for name in OPTIONS),
        ("SGD", "bfloat16", {}),
        ("Momentum", "float16", {}),
        ("Rprop", "bfloat16", {"multi_precision": True}),
        ("AdamW", "bfloat16", {"multi_precision": True}),
        ("AdamW", "bfloat16", {"use_lowprecision_moment": True}),
        ("Adam", "float32", {"moment_bits": 16}),
        ("AdamW", "float32", {"moment_bits": 8}),
        ("Momentum", "float16", {"multi_precision": True}),
        ("Momentum", "bfloat16", {"multi_precision": True, "master_bits": 24}),
    ],
)
def test_our_own_run_resumes_exactly(name, dtype, options, tmp_path):
    network, other_network = model(dtype), model(dtype, rename=True)
    optimizer, other = (built(OURS, name, each, **options) for each in (network, other_network))
    train(network, optimizer, 5)
    other_network.set_state_dict(network.state_dict())
    other.set_state_dict(through_file(optimizer.state_dict(), tmp_path, return_numpy=True))
    assert (train(other_network, other) == train(network, optimizer)).all()


@every_class
@pytest.mark.parametrize("has_masters", [False, True])
def test_the_state_of_16_bit_weights_has_paddles_form(name, has_masters):
    # Paddle can make this state on a CPU, though it cannot step it.
    def job(library):
        network = model("bfloat16")
        optimizer = built(library, name, network)
        optimizer._multi_precision = has_masters
        block = paddle.base.framework.default_main_program().global_block()
        optimizer._create_accumulators(block, network.parameters())
        state = tensors_in(optimizer.state_dict())
        return optimizer, state, state.pop("master_weights", {})

    (optimizer, ours, our_masters), (_, theirs, masters) = run(job, OURS), run(job, THEIRS)
    assert our_masters.keys() == masters.keys()
    for key, tensor in (theirs | masters).items():
        own = (ours | our_masters)[key]
        assert (own.name, own.shape, own.dtype) == (tensor.name, tensor.shape, tensor.dtype)
        epsilon = paddle.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
        np.testing.assert_allclose(own.astype("float64"), tensor.astype("float64"), rtol=epsilon)
    rate = {key: value for key, value in optimizer.state_dict().items() if key == "LR_Scheduler"}
    optimizer.set_state_dict(theirs | {"master_weights": masters} | rate)


@pytest.mark.parametrize(
    ("name", "source"), [("Adam", THEIRS), ("Adamax", THEIRS), ("NAdam", OURS)]
)
def test_a_long_run_whose_powers_have_underflowed_resumes(name, source):
    def begun(library):
        weight = paddle.to_tensor([1.0], stop_gradient=False)
        weight.name = "w"
        weight.grad = paddle.to_tensor([0.5])
        return weight, getattr(library, name)(1e-3, 0.8, 0.9, parameters=[weight])

    (weight, optimizer), (other_weight, other) = begun(source), begun(OURS)
    for _ in range(2000):
        optimizer.step()
    other.set_state_dict(optimizer.state_dict())
    for each, its in (weight, optimizer), (other_weight, other):
        each.set_value(np.zeros(1, "f"))
        each.grad = paddle.to_tensor([-2.0])
        its.step()
    assert_close(other_weight.item() * 1e3, weight.item() * 1e3)


def test_a_layer_that_thawed_late_gets_its_own_state_in_a_rebuilt_model():
    network, other_network = model(), model(rename=True)
    theirs = THEIRS.Adam(0.01, parameters=network.parameters())
    network[0].weight.stop_gradient = True
    train(network, theirs)
    network[0].weight.stop_gradient = False
    train(network, theirs)
    other_network.set_state_dict(network.state_dict())
    ours = OURS.Adam(0.01, parameters=groups_of(other_network, {}, {})[::-1])
    ours.set_state_dict(theirs.state_dict())
    assert_close(train(other_network, ours), train(network, theirs))


def test_it_is_a_snapshot_that_holds_a_rate_which_was_set():
    network = model()
    optimizer = OURS.Momentum(0.1, parameters=network.parameters())
    train(network, optimizer)
    assert "LR_Scheduler" not in optimizer.state_dict()
    optimizer.set_lr(0.5)
    state = optimizer.state_dict()
    before = str(state)
    train(network, optimizer)
    assert str(state) == before
    for library, rate in (OURS, 0.5), (THEIRS, 0.1):
        other = library.Momentum(0.1, parameters=network.parameters())
        other.set_state_dict(state)
        assert other.get_lr() == rate


@pytest.mark.parametrize(
    ("saver", "edit", "message"),
    [
        ("Momentum", None, "unexpected"),
        ("Adamax", None, "unexpected"),
        ("Adam", lambda state: state.pop("linear_0.b_0_moment2_0"), "lacks"),
        ("Adam", lambda state: state.update({"linear_0.b_0_moment1_0": np.ones(9)}), "shape"),
        ("Adam", lambda state: state.pop("LR_Scheduler"), "had none"),
    ],
)
def test_a_refused_state_changes_nothing(saver, edit, message):
    def job(library):
        network = model()
        optimizer = built(library, saver, network)
        train(network, optimizer, 7)
        return optimizer.state_dict()

    state, network = run(job, THEIRS), model()
    optimizer = built(OURS, "Adam", network)
    train(network, optimizer)
    before = str(optimizer.state_dict())
    if edit:
        edit(state)
    with pytest.raises(ValueError, match=message):
        optimizer.set_state_dict(state)
    assert str(optimizer.state_dict()) == before


def test_other_betas_and_a_dropped_scheduler_are_reported():
    network = model()
    theirs = built(THEIRS, "Adam", network, beta2=0.9)
    train(network, theirs)
    with pytest.warns(UserWarning, match="beta1 and beta2"):
        built(OURS, "Adam", network).set_state_dict(theirs.state_dict())
    with pytest.warns(UserWarning, match="had a scheduler"):
        OURS.Adam(beta2=0.9, parameters=network.parameters()).set_state_dict(theirs.state_dict())


def test_lbfgs_resumes_its_own_state_and_refuses_paddles(tmp_path):
    def stepped(network, optimizer):
        def closure():
            optimizer.clear_grad()
            loss = loss_of(network)
            loss.backward()
            return loss

        optimizer.step(closure)
        return weights(network)

    networks = model(), model(rename=True), model()
    first, second, theirs = (
        library.LBFGS(0.1, 3, parameters=groups_of(network, {}, {}), weight_decay=0.01)
        for library, network in zip((OURS, OURS, THEIRS), networks, strict=True)
    )
    assert (stepped(networks[0], first) != weights(model())).all()
    networks[1].set_state_dict(networks[0].state_dict())
    second.set_state_dict(through_file(first.state_dict(), tmp_path))
    assert (stepped(networks[1], second) == stepped(networks[0], first)).all()
    assert second.state_dict()["state"] == {"func_evals": 6}
    stepped(networks[2], theirs)
    with pytest.raises(ValueError, match="cannot be continued"):
        second.set_state_dict(theirs.state_dict())


def test_the_average_is_shown_saved_and_ignored_by_paddle(tmp_path):
    network, reference, other_network = model(), model(), model(rename=True)
    ours = OURS.Momentum(0.05, parameters=network.parameters(), ema_decay=0.75)
    theirs = THEIRS.Momentum(0.05, parameters=reference.parameters())
    average = weights(reference)
    for _ in range(4):
        train(network, ours, 1)
        average = 0.75 * average + 0.25 * train(reference, theirs, 1)
    with ours.averaged():
        assert_close(weights(network), average)
        for call in ours.step, ours.state_dict:
            with pytest.raises(RuntimeError, match="inside averaged"):
                call()
    state = through_file(ours.state_dict(), tmp_path)
    other = OURS.Momentum(0.05, parameters=other_network.parameters(), ema_decay=0.75)
    other.set_state_dict(state)
    with other.averaged():
        assert_close(weights(other_network), average)
    with paddle.utils.unique_name.guard():
        back = THEIRS.Momentum(0.05, parameters=network.parameters())
        back.set_state_dict(state)
        assert_close(train(network, back), train(reference, theirs))
