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
        regularized = model[2].weight
        regularized.regularizer = paddle.regularizer.L2Decay(0.05)
        options = {}
        if name == "AdamW" and library is paddle:  # ours leaves out the decay, as the guide says
            options["apply_decay_param_fun"] = regularized.name.__ne__
        optimizer = getattr(library.optimizer, name)(
            0.01 if name == "Momentum" else 0.003,
            parameters=model.parameters(),
            weight_decay=0.01,
            grad_clip=library.nn.ClipGradByGlobalNorm(0.5),
            **options,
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


@pytest.mark.parametrize(
    "clip",
    [
        paddle.nn.ClipGradByValue(0.02, -0.01),
        paddle.nn.ClipGradByNorm(0.1),
        paddle.nn.ClipGradByGlobalNorm(0.1),
    ],
    ids=lambda clip: type(clip).__name__,
)
def test_paddles_clips_and_regularizers_are_taken(clip):
    ours, theirs = mlp(), mlp()
    for library, model in (ol, ours), (paddle, theirs):
        decay = paddle.regularizer.L1Decay(0.01)
        train(model, library.optimizer.SGD(0.1, model.parameters(), decay, grad_clip=clip), 10)
    assert_alike(ours, theirs, 10)


def test_a_regularizers_coefficient_is_seen_in_mid_run():
    p = parameter(np.ones(1))
    p.regularizer = paddle.regularizer.L2Decay(0.5)
    optimizer = ol.optimizer.SGD(1.0, parameters=[p])
    optimizer.apply_gradients([(p, np.zeros(1))])
    p.regularizer._coeff = 0.25
    optimizer.apply_gradients([(p, np.zeros(1))])
    assert p.item() == 0.375


class OwnClip(paddle.nn.ClipGradByNorm):
    pass


class OwnDecay(paddle.regularizer.L2Decay):
    pass


@pytest.mark.parametrize(
    "call",
    [
        lambda p: ol.optimizer.SGD(paddle.optimizer.lr.StepDecay(0.1, 1), [p]),
        lambda p: ol.optimizer.SGD(0.1, [p]).set_lr_scheduler(paddle.optimizer.lr.NoamDecay(1, 1)),
        lambda p: ol.optimizer.lr.LinearWarmup(paddle.optimizer.lr.StepDecay(0.1, 1), 2, 0, 0.1),
        lambda p: ol.optimizer.SGD(0.1, [p], grad_clip=OwnClip(1.0)),
        lambda p: ol.optimizer.SGD(0.1, [p], OwnDecay(1.0)),
        lambda p: setattr(p, "regularizer", OwnDecay(1.0)) or ol.optimizer.SGD(0.1, [p]),
        lambda p: paddle.incubate.LookAhead(ol.optimizer.SGD(0.1, [p])),
    ],
)
def test_what_needs_paddles_own_interface_points_to_it(call):
    with pytest.raises((TypeError, AttributeError), match=r"oarlock\.paddle"):
        call(parameter(np.ones(1)))


@pytest.mark.filterwarnings("ignore::UserWarning:paddle")
def test_paddle_model_works_with_a_constant_rate_and_refuses_our_scheduler(tmp_path):
    def prepared(library, rate):
        model = paddle.Model(mlp())
        optimizer = library.optimizer.Adam(rate, parameters=model.parameters())
        model.prepare(optimizer, paddle.nn.MSELoss())
        return model

    def fit(model, **options):
        rows = paddle.io.TensorDataset(list(map(paddle.to_tensor, normal([(8, 8), (8, 1)], 0))))
        model.fit(rows, batch_size=4, shuffle=False, verbose=0, **options)

    first, ours, theirs = prepared(ol, 0.01), prepared(ol, 0.5), prepared(paddle, 0.01)
    fit(first, save_dir=str(tmp_path))
    ours.load(str(tmp_path / "final"))
    fit(ours)
    fit(theirs, epochs=2)
    assert_alike(ours.network, theirs.network, 4)
    ours._optimizer._learning_rate = 0.25  # as ReduceLROnPlateau does
    assert ours._optimizer.get_lr() == 0.25
    with pytest.raises(TypeError, match=r"oarlock\.paddle"):
        fit(prepared(ol, ol.optimizer.lr.StepDecay(0.1, 1)))


@pytest.mark.parametrize("name", ["ClipGradByValue", "ClipGradByNorm", "ClipGradByGlobalNorm"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_our_clips_are_called_on_pairs_as_paddles_are(name, is_sparse):
    model = mlp()
    tables = [paddle.nn.Embedding(4, 8, sparse=sparse) for sparse in (is_sparse, False)]
    for table in tables:
        table.weight.set_value(normal([(4, 8)], 0)[0])
        model.clear_gradients()
        model(table(paddle.to_tensor([1, 1, 3]))).sum().backward()
    shared = [(model[0].weight, None), *((p, p.grad) for p in model.parameters())]
    ours, theirs = (
        getattr(library.nn, name)(0.1)([*shared, (table.weight, table.weight.grad)])
        for library, table in zip((ol, paddle), tables, strict=True)
    )
    assert [id(p) for p, _ in ours[:-1]] == [id(p) for p, _ in theirs[:-1]]
    for (_, one), (_, other) in zip(ours, theirs, strict=True):
        assert (type(one), one.dtype) == (type(other), other.dtype)
        np.testing.assert_allclose(one.numpy(), other.numpy(), rtol=4 * EPS, atol=EPS)
