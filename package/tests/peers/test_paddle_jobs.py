"""Paddle programs on oarlock.paddle, each beside the same run on Paddle's own optimizer."""

import contextlib
import importlib
import inspect
import re
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import mix_precision_utils

import oarlock as ol
from tests.peers.paddle_runs import (
    BETAS,
    OPTIONS,
    OURS,
    THEIRS,
    X,
    Y,
    assert_close,
    assert_same_run,
    groups_of,
    loss_of,
    model,
    run,
    train,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:paddle", "ignore:Op `increment`")
every_class = pytest.mark.parametrize("name", OPTIONS)
L1Decay, L2Decay = paddle.regularizer.L1Decay, paddle.regularizer.L2Decay


def takes(name, argument):
    return argument in inspect.signature(getattr(THEIRS, name)).parameters


def test_the_module_stands_in_for_paddles():
    from oarlock.paddle.lr import StepDecay

    assert StepDecay is THEIRS.lr.StepDecay
    for name in THEIRS.__all__:
        assert issubclass(getattr(OURS, name), getattr(THEIRS, name))


@every_class
@pytest.mark.parametrize("has_options", [False, True])
def test_a_model_with_param_attr_a_scheduler_a_clip_and_decay(name, has_options):
    def job(library):
        network = model(attributes=True)
        rate = 0.01 if name == "Rprop" else library.lr.CosineAnnealingDecay(0.02, 10)
        options = {"grad_clip": paddle.nn.ClipGradByGlobalNorm(0.3), **OPTIONS[name]}
        options |= {"weight_decay": 0.1} if takes(name, "weight_decay") else {}
        options = options if has_options else {}
        optimizer = getattr(library, name)(rate, parameters=network.parameters(), **options)
        return train(network, optimizer, 8)

    assert abs(assert_same_run(job) - weights(model())).max() > 1e-4


@every_class
@pytest.mark.parametrize("decay", [0.2, L1Decay(0.05), None], ids=["number", "l1", "none"])
def test_groups_overwrite_param_attr(name, decay):
    if name == "AdamW" and not isinstance(decay, float):
        decay = 0.0

    def job(library):
        network = model(attributes=True)
        first = {"learning_rate": 0.3, "weight_decay": decay, **OPTIONS[name]}
        for key in ("amsgrad", "batch_num", "etas"):  # Paddle ignores these in a group
            first.pop(key, None)
        groups = groups_of(network, first, {"grad_clip": paddle.nn.ClipGradByValue(0.1)})
        options = {"weight_decay": 0.1} if takes(name, "weight_decay") else {}
        return train(network, getattr(library, name)(0.01, parameters=groups, **options))

    assert_same_run(job)


class Halving(paddle.nn.ClipGradByGlobalNorm):
    def _dygraph_clip(self, params_grads):
        return [(p, g / 2) for p, g in super()._dygraph_clip(params_grads)[1:]]


class Cubic(paddle.regularizer.L2Decay):
    def __call__(self, param, grad, block):
        return self._coeff * param**3


@pytest.mark.parametrize("name", ["SGD", "Adam"])
@pytest.mark.parametrize(
    "options",
    [
        {"grad_clip": paddle.nn.ClipGradByValue(0.1, -0.05)},
        {"grad_clip": paddle.nn.ClipGradByNorm(0.1)},
        {"grad_clip": Halving(0.2), "weight_decay": 0.1},
        {"grad_clip": paddle.nn.ClipGradByGlobalNorm(0.2), "weight_decay": Cubic(0.5)},
    ],
    ids=["value", "norm", "own clip", "own regularizer"],
)
def test_clips_and_regularizers(name, options):
    def job(library):
        network = model("float32", attributes=True)  # Paddle's clip by norm has no float64
        optimizer = getattr(library, name)(0.05, parameters=network.parameters(), **options)
        return train(network, optimizer)

    assert_same_run(job)


def test_oarlocks_clips_and_regularizers_serve_too():
    def job(library):
        network, home = model(), ol if library is OURS else paddle
        decay, clip = home.regularizer.L1Decay(0.1), home.nn.ClipGradByGlobalNorm(0.2)
        return train(network, library.SGD(0.1, network.parameters(), decay, clip))

    assert_same_run(job)


def test_groups_share_the_norm_of_one_clip_but_not_those_of_two():
    clip = paddle.nn.ClipGradByGlobalNorm

    def shared(library):
        network = model()
        parameters = groups_of(network, {}, {}) if library is OURS else network.parameters()
        return train(network, library.SGD(0.1, parameters, grad_clip=clip(0.1)))

    def separate(library):
        network = model()
        groups = groups_of(network, {"grad_clip": clip(0.1)}, {"grad_clip": clip(0.1)})
        return train(network, library.SGD(0.1, groups))

    assert abs(assert_same_run(shared) - assert_same_run(separate)).max() > 1e-3


def test_decay_is_filtered_by_name_at_each_step():
    def job(library):
        network = model()
        decaying = [p.name for p in network.parameters() if p.ndim > 1]
        options = {"weight_decay": 0.5, "apply_decay_param_fun": decaying.__contains__, **BETAS}
        optimizer = library.AdamW(0.05, parameters=network.parameters(), **options)
        train(network, optimizer)
        decaying[0] = network[0].bias.name
        return train(network, optimizer)

    assert_same_run(job)


def test_lamb_excludes_by_parameter_and_a_group_without_decay_has_none():
    def excluding(library):
        network = model()
        first = {p.name for p in network[0].parameters()}
        options = {"exclude_from_weight_decay_fn": lambda p: p.name in first}
        return train(network, library.Lamb(0.01, 0.5, parameters=network.parameters(), **options))

    def grouped(library):
        network = model()
        groups = groups_of(network, {"weight_decay": 0}, {})
        return train(network, library.Lamb(0.01, 0.5, parameters=groups))

    assert_same_run(excluding)
    assert_same_run(grouped, excluding)


def test_lr_ratio_works_on_a_cpu():
    def job(library):
        network = model()
        ratios = {p.name: 0.25 for p in network[0].parameters()} | {network[2].weight.name: 1}
        network[2].bias.stop_gradient = True  # the callback is not asked about it
        options = {"lr_ratio": lambda p: ratios[p.name]} if library is OURS else {}
        groups = groups_of(network, {} if options else {"learning_rate": 0.25}, {})
        return train(network, library.AdamW(0.05, parameters=groups, weight_decay=0.5, **options))

    assert_same_run(job)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_subclass_that_sets_each_rate_in_append_optimize_op(is_grouped):
    def job(library):
        class LayerWise(library.AdamW):
            def _append_optimize_op(self, block, param_and_grad):
                if isinstance(param_and_grad, dict):
                    param_and_grad = self._update_param_group(param_and_grad)
                parameter = param_and_grad[0]
                before = parameter.optimize_attr["learning_rate"]
                parameter.optimize_attr["learning_rate"] *= 0.5**parameter.ndim
                parameter.scale_(1 - self._weight_decay / 10)
                super()._append_optimize_op(block, param_and_grad)
                parameter.optimize_attr["learning_rate"] = before

        network = model(attributes=True)
        groups = groups_of(network, {"weight_decay": 0.3, "beta1": 0.5}, {"learning_rate": 0.5})
        parameters = groups if is_grouped else network.parameters()
        clip = paddle.nn.ClipGradByValue(0.1)
        return train(network, LayerWise(0.05, parameters=parameters, grad_clip=clip))

    assert_same_run(job)


@every_class
def test_a_subclass_that_overrides_create_param_lr(name):
    def job(library):
        class Scaled(getattr(library, name)):
            def _create_param_lr(self, param_and_grad):
                return super()._create_param_lr(param_and_grad) / param_and_grad[0].ndim

        network = model(attributes=True)
        options = OPTIONS[name] | ({"weight_decay": 0.1} if takes(name, "weight_decay") else {})
        return train(network, Scaled(0.01, parameters=network.parameters(), **options))

    assert_same_run(job)


def test_a_subclass_with_its_own_accumulator_saves_and_resumes_it(tmp_path):
    def job(library):
        class Smoothed(library.Momentum):
            def _create_accumulators(self, block, parameters):
                super()._create_accumulators(block, parameters)
                for parameter in parameters:
                    self._add_accumulator("smooth", parameter)

            def _append_optimize_op(self, block, param_and_grad):
                parameter, gradient = param_and_grad
                smooth = self._get_accumulator("smooth", parameter)
                smooth.scale_(0.5).add_(gradient + self._get_accumulator("velocity", parameter) / 8)
                super()._append_optimize_op(block, (parameter, smooth))

        network = model()
        first = Smoothed(0.01, parameters=network.parameters())
        train(network, first)
        paddle.save(first.state_dict(), str(tmp_path / "run.pdopt"))
        with paddle.utils.unique_name.guard():
            second = Smoothed(0.01, parameters=network.parameters())
            second.set_state_dict(paddle.load(str(tmp_path / "run.pdopt")))
            return train(network, second)

    assert_same_run(job)


def test_a_subclass_that_runs_paddles_kernel_on_the_accumulators():
    def job(library):
        class Own(library.Adam):
            _append_optimize_op = THEIRS.Adam._append_optimize_op

        network = model()
        optimizer = Own(0.05, parameters=network.parameters())
        train(network, optimizer)
        power = optimizer.state_dict()[f"{network[0].bias.name}_beta1_pow_acc_0"]
        return np.append(weights(network), power.item())

    assert_same_run(job)


@pytest.mark.parametrize("hook", ["_apply_optimize", "_finish_update", "append_regularization_ops"])
def test_a_method_that_is_patched_on_the_object_is_called(hook):
    def job(library):
        network = model()
        optimizer = library.SGD(0.1, groups_of(network, {"learning_rate": 0.5}, {}))
        with mock.patch.object(optimizer, hook, wraps=getattr(optimizer, hook)) as patched:
            train(network, optimizer)
        return np.append(train(network, optimizer), patched.call_count)

    assert assert_same_run(job)[-1] == 8


class Rows(paddle.io.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return np.float32(X[index]), np.float32(Y[index])


def prepared(optimizer_for, network):
    fitted = paddle.Model(network)
    fitted.prepare(optimizer_for(network.parameters()), paddle.nn.MSELoss())
    return fitted


def fit(fitted, **options):
    fitted.fit(Rows(), batch_size=8, shuffle=False, verbose=0, **{"epochs": 2} | options)
    return weights(fitted.network)


@pytest.mark.parametrize("name", ["AdamW", "Momentum", "ASGD", "Adadelta"])
@pytest.mark.parametrize("label", [None, "opt"])
def test_paddle_model_steps_the_scheduler_saves_and_loads(name, label, tmp_path):
    def job(library):
        def optimizer_for(parameters):
            rate = library.lr.LinearWarmup(library.lr.StepDecay(0.05, 2, 0.5), 2, 0.01, 0.05)
            return getattr(library, name)(rate, parameters=parameters, name=label)

        fit(prepared(optimizer_for, model("float32")), save_dir=str(tmp_path))
        with paddle.utils.unique_name.guard():
            resumed = prepared(optimizer_for, model("float32"))
            resumed.load(str(tmp_path / "final"))
            return np.append(fit(resumed), resumed._optimizer.get_lr())

    assert assert_same_run(job)[-1] == 0.05 / 8


def test_paddle_models_plateau_callback_cuts_the_rate():
    def job(library):
        fitted = prepared(lambda parameters: library.SGD(0.1, parameters), model("float32"))
        plateau = paddle.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=9, verbose=0)
        if library is THEIRS:  # its step goes on with the rate that it has cached
            fitted._optimizer._learning_rate_map = mock.MagicMock(get=lambda *_: rate_of(fitted))
        fit(fitted, eval_data=Rows(), epochs=3, callbacks=[plateau])
        return np.append(weights(fitted.network), fitted._optimizer.get_lr())

    def rate_of(fitted):
        return paddle.to_tensor(fitted._optimizer.get_lr())

    assert assert_same_run(job)[-1] < 0.1


def test_paddle_model_takes_groups():
    def job(library):
        network = model("float32")
        for parameter in network[0].parameters():
            parameter.optimize_attr["learning_rate"] = 0.5
        groups = groups_of(network, {"learning_rate": 0.5}, {})
        return fit(prepared(lambda p: library.SGD(0.1, groups if library is OURS else p), network))

    assert_same_run(job)


@contextlib.contextmanager
def amp_enabled():
    """Paddle turns AMP off on a CPU."""
    place = mock.Mock(is_gpu_place=lambda: False, is_xpu_place=lambda: False)
    tracer = mock.Mock(_expected_place=place)
    with contextlib.ExitStack() as stack:
        for name in ("paddle.amp.grad_scaler", "paddle.amp.auto_cast"):
            module = importlib.import_module(name)
            stack.enter_context(mock.patch.object(module, "_dygraph_tracer", return_value=tracer))
        stack.enter_context(mock.patch.object(module.amp_global_state(), "amp_dtype", "float16"))
        stack.enter_context(
            mock.patch.object(module, "_is_custom_device_bfloat16_supported", return_value=True)
        )
        yield


@pytest.mark.parametrize("way", ["step", "groups", "minimize", "lookahead"])
def test_grad_scaler_unscales_and_skips(way):
    def job(library):
        network = model("float32")
        parameters = groups_of(network, {}, {}) if way == "groups" else network.parameters()
        optimizer = inner = library.Momentum(0.05, parameters=parameters)
        if way == "lookahead":
            optimizer = paddle.incubate.LookAhead(inner, 0.5, 2)
        with amp_enabled():
            scaler = paddle.amp.GradScaler(init_loss_scaling=1024.0, decr_every_n_nan_or_inf=1)
            scaler._scale = scaler._scale.reshape([])  # or its message fails on a new NumPy
            for factor in 1, np.inf, 1, 1:
                scaled = scaler.scale(loss_of(network).astype("float32") * factor)
                scaled.backward()
                if way == "minimize":
                    scaler.minimize(optimizer, scaled)
                else:
                    scaler.step(optimizer)
                    scaler.update()
                optimizer.clear_grad(set_to_zero=False)
        assert library is THEIRS or inner.skipped_steps == 1
        return np.append(weights(network), scaler._scale.item())

    assert assert_same_run(job)[-1] == 512


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_decorate_turns_master_weights_on(dtype):
    # Paddle has no 16-bit AdamW for a CPU, so its run is in float32, on the same gradients.
    network, reference = model("float32"), model("float32")
    ours = OURS.AdamW(1e-4, parameters=network.parameters())
    theirs = THEIRS.AdamW(1e-4, parameters=reference.parameters())
    with amp_enabled():
        network, ours = paddle.amp.decorate(network, ours, level="O2", dtype=dtype)
    for one, other in zip(network.parameters(), reference.parameters(), strict=True):
        other.set_value(one.astype("float32"))
    for _ in range(5):
        loss_of(network).backward()
        for one, other in zip(network.parameters(), reference.parameters(), strict=True):
            other.grad = one.grad.astype("float32")
        ours.step()
        theirs.step()
        network.clear_gradients(set_to_zero=False)
    saved = ours.state_dict()
    for one, other in zip(network.parameters(), reference.parameters(), strict=True):
        assert one.dtype == getattr(paddle, dtype)
        assert_close(saved["master_weights"][one.name].numpy(), other.numpy())
        assert f"{one.name}_fp32_master_0_moment1_0" in saved


@pytest.mark.parametrize("way", ["step", "minimize"])
def test_lookahead(way):
    def job(library):
        network = model("float32")
        inner = library.Adam(0.01, parameters=network.parameters())
        optimizer = paddle.incubate.LookAhead(inner, 0.3, 2)
        for _ in range(5):
            loss = loss_of(network)
            loss.backward()
            optimizer.step() if way == "step" else optimizer.minimize(loss)
            optimizer.clear_grad()
        return weights(network)

    assert_same_run(job)


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("is_wrapped", [True, False])
def test_gradients_in_main_grad(is_wrapped, is_grouped):
    def job(library):
        network = model("float32")
        mix_precision_utils.MixPrecisionLayer(network, "bfloat16")
        groups = groups_of(network, {}, {"learning_rate": 0.5})
        optimizer = library.AdamW(0.01, parameters=groups if is_grouped else network.parameters())
        if is_wrapped or library is THEIRS:  # Paddle's AdamW alone does not look there
            optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
        return train(network, optimizer)

    assert abs(assert_same_run(job) - weights(model())).max() > 0.01


def test_gradients_accumulate_and_layers_thaw():
    def job(library):
        network = model()
        network[0].weight.stop_gradient = True
        optimizer = library.Adam(0.05, parameters=network.parameters())
        train(network, optimizer)
        network[0].weight.stop_gradient = False
        loss_of(network).backward()
        return train(network, optimizer)

    assert_same_run(job)


@pytest.mark.parametrize(("name", "options"), [("SGD", {}), ("Adagrad", {}), ("Momentum", {})])
def test_a_sparse_embedding(name, options):
    def job(library):
        paddle.seed(0)
        table = paddle.nn.Embedding(6, 3, sparse=library is OURS or name == "SGD")
        clip = paddle.nn.ClipGradByGlobalNorm(0.5) if name != "SGD" else None
        optimizer = getattr(library, name)(0.1, parameters=table.parameters(), grad_clip=clip)
        for rows in [1, 1, 2], [4, 2], [0, 5, 1]:
            table(paddle.to_tensor(rows)).square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        return table.weight.numpy()

    assert_same_run(job)


def test_lazy_adam_leaves_the_other_rows_alone():
    table = paddle.nn.Embedding(4, 2, sparse=True)
    optimizer = OURS.Adam(0.1, parameters=table.parameters(), lazy_mode=True)
    for row in 0, 1:
        before = table.weight.numpy()
        table(paddle.to_tensor([row])).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        assert np.flatnonzero((table.weight.numpy() != before).any(axis=1)).tolist() == [row]


def test_a_model_that_is_made_lazily_and_has_integer_weights():
    def job(library):
        with paddle.LazyGuard():
            layer = paddle.nn.Linear(2, 1, paddle.nn.initializer.Constant(0.5))
        codes = paddle.to_tensor([1, 2])
        optimizer = library.Momentum(0.1, parameters=[*layer.parameters(), codes])
        for parameter in layer.parameters():
            parameter.initialize()
        for _ in range(2):
            layer(paddle.ones([1, 2])).sum().backward()
            optimizer.step()
        return layer.weight.numpy()

    assert_same_run(job)


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs(search):
    def job(library):
        weight = paddle.to_tensor(np.zeros(4), stop_gradient=False)
        optimizer = library.LBFGS(0.5, 3, line_search_fn=search, parameters=[weight])

        def closure():
            optimizer.clear_grad()
            loss = (paddle.to_tensor(X) @ weight - paddle.to_tensor(Y[:, 0])).square().mean()
            loss.backward()
            return loss

        first = optimizer.step(closure)
        optimizer.learning_rate = 0.25
        optimizer.max_iter = 2
        optimizer.step(closure)
        return np.append(weight.numpy(), [first.item(), optimizer.state["func_evals"]])

    assert_same_run(job)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:paddle")
def test_a_step_inside_a_function_that_is_traced():
    def job(library):
        network = model("float32")
        optimizer = library.Momentum(0.1, parameters=network.parameters())

        @paddle.jit.to_static
        def train_on(inputs):
            network(inputs).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()

        for _ in range(2):
            train_on(paddle.to_tensor(np.float32(X)))
        return weights(network)

    assert_same_run(job)


def test_rescale_grad_works_on_a_cpu():
    def job(library):
        network = model()
        rate, options = (0.1, {"rescale_grad": 0.25}) if library is OURS else (0.025, {})
        return train(network, library.Momentum(rate, parameters=network.parameters(), **options))

    assert_same_run(job)


def test_static_mode_is_refused():
    network = model()
    optimizer = OURS.SGD(0.1, network.parameters())
    paddle.enable_static()
    try:
        for call in lambda: OURS.Adam(), optimizer.step, lambda: optimizer.minimize(None):
            with pytest.raises(RuntimeError, match="only in eager"):
                call()
    finally:
        paddle.disable_static()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"learning_rate": -0.1}, ValueError, "at least 0"),
        ({"learning_rate": ol.optimizer.lr.StepDecay(0.1, 1)}, TypeError, "paddle.optimizer.lr"),
        ({"grad_clip": 1.0}, TypeError, "grad_clip must be"),
        ({"moment_bits": 4}, ValueError, "moment_bits"),
        ({"group": {"lr": 0.1}}, ValueError, "use 'learning_rate'"),
        ({"group": {"weight_decy": 0.1}}, ValueError, "cannot obey"),
        ({"group": {"momentum": 0.1}}, ValueError, "cannot obey"),
        ({"group": {"beta1": 1.5}}, ValueError, "beta1"),
        ({"group": {"learning_rate": THEIRS.lr.StepDecay(0.1, 1)}}, TypeError, "a scheduler"),
        ({"parameters": None}, ValueError, "pass parameters="),
        ({"parameters": iter([])}, ValueError, "used up"),
        ({"parameters": [np.ones(2)]}, TypeError, "Paddle's tensors"),
    ],
)
def test_a_refused_constructor_leaves_the_parameters_alone(options, error, message):
    network, options = model(attributes=True), dict(options)
    groups = groups_of(network, {"name": "body"}, options.pop("group", {}))
    with pytest.raises(error, match=re.escape(message)):
        OURS.Adam(**{"parameters": groups} | options)
    assert network[0].weight.optimize_attr["learning_rate"] == 0.5


def test_paddles_faults_are_not_copied():
    def stepped(library, gradient, listed=1, dtype="float32", steps=1, rate=1.0, **options):
        weight = paddle.to_tensor([1.0] * 256, dtype, stop_gradient=False)
        optimizer = library.SGD(rate, [weight] * listed, **options)
        weight.grad = paddle.full([256], gradient, dtype)
        for _ in range(steps):
            optimizer.step()
        return weight.astype("float32").mean().item()

    assert (stepped(THEIRS, 1, listed=2), stepped(OURS, 1, listed=2)) == (-1, 0)
    small = {"dtype": "bfloat16", "steps": 100, "rate": 1e-3}
    assert stepped(THEIRS, 1, **small) == 1
    assert stepped(OURS, 1, **small) == pytest.approx(0.9, abs=0.005)  # 5 standard errors
    for clip in None, paddle.nn.ClipGradByGlobalNorm(1.0):
        assert np.isnan(stepped(THEIRS, np.nan, grad_clip=clip))
        with pytest.warns(RuntimeWarning, match="not finite"):
            assert stepped(OURS, np.nan, grad_clip=clip) == 1


def test_minimize_needs_a_backward_pass_and_obeys_its_arguments():
    network = model()
    optimizer = OURS.SGD(0.1, network.parameters())
    loss = loss_of(network)
    with pytest.raises(RuntimeError, match="backward"):
        optimizer.minimize(loss)
    loss.backward()
    _, pairs = optimizer.minimize(loss, None, network[0].parameters(), {network[0].bias.name})
    assert [p.name for p, _ in pairs] == [network[0].weight.name]
    assert np.flatnonzero(weights(network) != weights(model())).tolist() == list(range(20))


def test_apply_gradients_takes_a_parameter_that_is_in_no_group():
    def job(library):
        network = model()
        optimizer = library.Adam(0.05, parameters=network[0].parameters())
        for _ in range(2):
            loss_of(network).backward()
            optimizer.apply_gradients([(p, 2 * p.grad) for p in network.parameters()])
        return train(network, optimizer)

    assert_same_run(job)


def test_momentum_leaves_the_callers_groups_as_they_are():
    groups = groups_of(model(), {"weight_decay": 0.1}, {})
    run(lambda library: library.Momentum(0.1, parameters=groups), OURS)
    assert [list(group) for group in groups] == [["params", "weight_decay"], ["params"]]
    assert groups[0]["weight_decay"] == 0.1
