"""JAX's arrays, which can be gradients but not parameters. JAX is never imported."""

import sys


def is_jax(value: object) -> bool:
    """Say whether a value is an array of JAX's, or stands for one in a traced function."""
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def refuse_tracer(gradient: object) -> None:
    """Raise if a JAX array has no values, as inside ``jax.jit``."""
    if isinstance(gradient, sys.modules["jax"].core.Tracer):
        raise TypeError(
            "a step updates arrays in place, which JAX cannot trace; jit the function that "
            "computes the gradients, and take the step outside it"
        )


def refuse_parameter(parameter: object) -> None:
    """Raise if a parameter is JAX's."""
    if is_jax(parameter):
        raise TypeError(
            "a JAX array is immutable, so it cannot be updated in place; keep the parameters as "
            "NumPy arrays, which JAX's functions take: params = jax.tree.map(np.array, params)"
        )
