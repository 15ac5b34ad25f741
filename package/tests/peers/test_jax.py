"""JAX's gradients on NumPy parameters, beside optax, and LBFGS beside SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.example_libraries import stax
from scipy import optimize

import oarlock as ol

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)


def stax_model():
    init, apply = stax.serial(stax.Dense(4), stax.Tanh, stax.Dense(1))
    return init(jax.random.key(0), (-1, 4))[1], apply


def dict_model():
    (first, _, last), _ = stax_model()
    layers = {"z": {"kernel": first[0], "bias": first[1]}, "a": {"kernel": last[0], "bias": None}}

    def apply(variables, x):
        first, last = variables["params"]["z"], variables["params"]["a"]
        return jnp.tanh(x @ first["kernel"] + first["bias"]) @ last["kernel"]

    return {"params": layers}, apply


@pytest.mark.parametrize("model", [stax_model, dict_model])
def test_the_result_of_jax_grad_steps_as_optax_does(model):
    theirs, apply = model()
    gradient = jax.jit(jax.grad(lambda params: jnp.mean((apply(params, X) - X[:, :1]) ** 2)))
    ours = jax.tree.map(np.array, theirs)
    optimizer = ol.optimizer.AdamW(0.01, parameters=ours, weight_decay=0.1)
    rule = optax.adamw(0.01, weight_decay=0.1)
    state = rule.init(theirs)
    for _ in range(10):
        optimizer.apply_gradients(gradient(ours))
        changes, state = rule.update(gradient(theirs), state, theirs)
        theirs = optax.apply_updates(theirs, changes)
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=32 * np.finfo(np.float32).eps)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16, jnp.int32])
def test_a_gradient_of_any_type_acts_by_its_values(dtype):
    w = np.zeros(3)
    optimizer = ol.optimizer.SGD(1.0, {"w": w})
    optimizer.apply_gradients({"w": jnp.arange(3, dtype=dtype)})
    optimizer.apply_gradients([(w, jnp.arange(3, dtype=dtype))])
    assert w.tolist() == [0, -2, -4]


def test_the_conjugate_of_jax_grad_leads_downhill():
    z = np.zeros(2, np.complex64)
    gradient = jax.grad(lambda z: jnp.sum(jnp.abs(z - np.array([1 + 2j, -3j])) ** 2))
    ol.optimizer.SGD(0.5, z).apply_gradients(gradient(z).conj())
    np.testing.assert_allclose(z, [1 + 2j, -3j], atol=4 * np.finfo(np.float32).eps)


def test_an_immutable_parameter_is_refused_with_the_cure():
    with pytest.raises(TypeError, match=r"jax.tree.map\(np.array, params\)"):
        ol.optimizer.SGD(0.1, {"l": {"w": jnp.ones(2)}})
    with pytest.raises(TypeError, match="immutable"):
        ol.optimizer.SGD(0.1, {"w": np.ones(2)}).replace_parameter("w", jnp.ones(2))
    with pytest.raises(ValueError, match=r"np.array\(data\)"):
        ol.Parameter(jnp.ones(2))


def test_a_step_inside_jit_is_refused():
    optimizer = ol.optimizer.SGD(0.1, {"w": np.ones(2)})
    with pytest.raises(TypeError, match="outside it"):
        jax.jit(optimizer.apply_gradients)({"w": jnp.ones(2)})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lbfgs_takes_value_and_grad(dtype):
    params = {"w": np.zeros((4, 1), dtype), "b": np.zeros((), dtype)}
    y = np.sin(X).sum(1, keepdims=True)
    evaluate = jax.jit(jax.value_and_grad(lambda p: jnp.mean((X @ p["w"] + p["b"] - y) ** 2)))
    optimizer = ol.optimizer.LBFGS(max_iter=99, line_search_fn="strong_wolfe", parameters=params)
    optimizer.step(lambda: evaluate(params))
    best = np.linalg.lstsq(np.c_[X, np.ones(16)], y)[0].ravel()
    assert optimizer.stop_reason in ("tolerance_grad", "tolerance_change", "rounding")
    np.testing.assert_allclose(np.append(params["w"], params["b"]), best, atol=1e-3)


def test_lbfgs_needs_no_more_evaluations_than_scipy_on_a_long_rosenbrock_function():
    x, losses = np.tile([-1.2, 1.0], 500), []
    theirs = optimize.minimize(optimize.rosen, x, jac=optimize.rosen_der, method="L-BFGS-B")

    def closure():
        losses.append(optimize.rosen(x))
        return losses[-1], optimize.rosen_der(x)

    ol.optimizer.LBFGS(1, 10**4, line_search_fn="strong_wolfe", parameters=x).step(closure)
    assert optimize.rosen(x) < theirs.fun + 1e-7
    assert len(losses) <= 1.2 * theirs.nfev
