"""Optimizers on Paddle's tensors."""

import numpy as np
import paddle
import pytest

import oarlock as ol
from tests.optimizer.common import assert_identical, normal

EPS = np.finfo(np.float32).eps


def mlp():
    paddle.seed(0)
    linear, attr = paddle.nn.Linear, paddle.ParamAttr
    return paddle.nn.Sequential(
        linear(8, 16, attr(learning_rate=0.5), attr(need_clip=False)),
        paddle.nn.Tanh(),
        linear(16, 16),
        paddle.nn.Tanh(),
        linear(16, 1),
    )


def train(model, optimizer, steps):
    x, losses = paddle.to_tensor(normal([(32, 8)], 0)[0]), []
    for _ in range(steps):
        loss = (model(x) - x[:, :1] * x[:, 1:2]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses


def assert_alike(ours, theirs, steps):
    for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        np.testing.assert_allclose(one.numpy(), other.numpy(), rtol=steps * EPS, atol=steps * EPS)


def parameter(array, dtype="float32"):
    tensor = paddle.to_tensor(array.astype(np.float64)).cast(dtype)
    return paddle.base.framework.EagerParamBase.from_tensor(tensor)


@pytest.mark.parametrize("name", ["AdamW", "Adam", "Momentum"])
def test_an_mlp_follows_paddles_optimizer_for_100_steps(name):
    ours, theirs = mlp(), mlp()
    for library, model in (ol, ours), (paddle, theirs):
        if name != "AdamW":
            model[2].weight.regularizer = paddle.regularizer.L2Decay(0.05)
        optimizer = getattr(library.optimizer, name)(
            0.01 if name == "Momentum" else 0.003,
            parameters=model.parameters(),
            weight_decay=0.01,
            grad_clip=library.nn.ClipGradByGlobalNorm(0.5),
        )
        losses = train(model, optimizer, 100)
        assert losses[-1] < losses[0] / 2
    assert_alike(ours, theirs, 100)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_every_dtype_gives_what_it_gives_on_arrays(dtype):
    shapes = [(5, 3), (67,), ()]
    arrays = normal(shapes, 0, getattr(ol, dtype))
    tensors = [parameter(array, dtype) for array in arrays]
    plain, held = (ol.optimizer.AdamW(0.01, parameters=each) for each in (arrays, tensors))
    for step in range(3):
        gradients = normal(shapes, step + 1, getattr(ol, dtype))
        plain.apply_gradients(zip(arrays, gradients, strict=True))
        held.apply_gradients(
            (t, parameter(g, dtype).detach()) for t, g in zip(tensors, gradients, strict=True)
        )
    for tensor, array in zip(tensors, arrays, strict=True):
        assert tensor.cast("float64").tolist() == array.astype(np.float64).tolist()
    assert_identical(held.state_dict(), plain.state_dict())


def test_sparse_embedding_gradients_equal_dense_ones():
    tables = [paddle.nn.Embedding(6, 3, sparse=sparse) for sparse in (True, False)]
    tables[1].set_state_dict(tables[0].state_dict())
    for table in tables:
        optimizer = ol.optimizer.AdamW(0.1, parameters=table.parameters())
        for rows in [1, 1, 2], [4, 2], [0, 5, 1, 5, 3, 3]:
            table(paddle.to_tensor(rows)).square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()
            optimizer.step()
    assert_alike(*tables, 3)


def test_freezing_attributes_and_new_values_are_seen_in_mid_run():
    p = parameter(np.ones(1))
    optimizer = ol.optimizer.SGD(1.0, parameters=[p])
    p.sum().backward()
    optimizer.step()
    p.stop_gradient = True
    optimizer.step()
    assert p.item() == 0
    p.stop_gradient, p.optimize_attr = False, {"learning_rate": 0.25}
    paddle.to_tensor([8.0])._share_buffer_to(p)
    optimizer.step()
    assert p.item() == 7.75
    optimizer.clear_grad(set_to_zero=True)
    assert p.grad.item() == 0
    optimizer.clear_grad()
    assert p.grad is None


@pytest.mark.parametrize("free", ["_clear", "_clear_data"])
def test_a_parameter_whose_memory_was_freed_is_refused(free):
    p = parameter(np.ones(2))
    optimizer = ol.optimizer.SGD(1.0, parameters=[p])
    optimizer.apply_gradients([(p, np.ones(2, "f"))])
    getattr(p, free)()
    with pytest.raises(ValueError, match="no memory"):
        optimizer.apply_gradients([(p, np.ones(2, "f"))])


def test_paddles_names_reach_callbacks_but_not_checkpoints():
    first, second, asked = mlp(), mlp(), []
    with pytest.warns(UserWarning, match="matched no parameter"):
        saved = ol.optimizer.AdamW(
            parameters=first.parameters(), apply_decay_param_fun=asked.append
        )
    assert asked == [p.name for p in first.parameters()]
    train(first, saved, 2)
    second.set_state_dict(first.state_dict())
    resumed = ol.optimizer.AdamW(parameters=second.parameters(), weight_decay=0)
    resumed.set_state_dict(saved.state_dict())
    assert train(second, resumed, 3) == train(first, saved, 3)


def test_a_step_between_forward_and_backward_is_an_error():
    p = parameter(np.ones(2))
    optimizer = ol.optimizer.SGD(0.1, parameters=[p])
    loss = p.sum()
    loss.backward()
    stale = (p * p).sum()
    optimizer.minimize(loss)
    assert p.tolist() == pytest.approx([0.9, 0.9])
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


@pytest.mark.parametrize("same_model", [True, False])
@pytest.mark.parametrize(
    ("name", "options"), [("Adam", {}), ("AdamW", {"amsgrad": True}), ("Momentum", {})]
)
def test_a_run_continues_from_paddles_state_dict(name, options, same_model, tmp_path):
    def build(library, model):
        rate = library.optimizer.lr.StepDecay(0.01, 1, 0.5)
        return getattr(library.optimizer, name)(rate, parameters=model.parameters(), **options)

    runs = [(model, build(paddle, model)) for model in (mlp(), mlp())]
    for model, optimizer in runs:
        train(model, optimizer, 7)
        optimizer._learning_rate.step()
    (ours, begun), (theirs, optimizer) = runs
    paddle.save((begun if same_model else optimizer).state_dict(), str(tmp_path / "run.pdopt"))
    resumed = build(ol, ours)
    resumed.set_state_dict(paddle.load(str(tmp_path / "run.pdopt")))
    train(ours, resumed, 10)
    train(theirs, optimizer, 10)
    assert_alike(ours, theirs, 10)


@pytest.mark.parametrize("steps", [1, 700, 3000])
def test_the_step_count_is_recovered_from_the_powers_of_beta(steps):
    p = parameter(np.ones(1))
    theirs, ours = paddle.optimizer.Adam(parameters=[p]), ol.optimizer.Adam(parameters=[p])
    p.sum().backward()
    for _ in range(steps):
        theirs.step()
    ours.set_state_dict(theirs.state_dict())
    assert ours.state_dict()["state"]["0"]["step"] == steps


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("Adam", {"beta2": 0.99}, "other values of beta"), ("Adamax", {}, "only Adam, AdamW")],
)
def test_another_runs_state_is_refused(name, options, message):
    model = mlp()
    theirs = getattr(paddle.optimizer, name)(parameters=model.parameters(), **options)
    train(model, theirs, 2)
    with pytest.raises(ValueError, match=message):
        ol.optimizer.Adam(parameters=model.parameters()).set_state_dict(theirs.state_dict())
