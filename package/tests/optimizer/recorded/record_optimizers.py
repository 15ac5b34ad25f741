"""Record the reference cases from the peers, in float64, into ``optimizers.npz``.

Run ``python -m tests.optimizer.recorded.record_optimizers`` from ``package/``, with Paddle 3.3.1,
PyTorch 2.13 and optax installed. Lion comes from optax, Muon from PyTorch, the rest from Paddle.
"""

from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import paddle
import torch

from tests.optimizer import reference
from tests.optimizer.recorded import LBFGS_CASES, LBFGS_STEPS, NOT_RECORDED, ROSENBROCK_START


def from_paddle(case, scale):
    parameters = {}
    for name, weight in reference.initial_weights().items():
        parameters[name] = paddle.create_parameter(weight.shape, "float64")
        parameters[name].name = name
        parameters[name].set_value(weight)
    arguments = reference.arguments(case, scale, paddle)
    optimizer = getattr(paddle.optimizer, case.optimizer)(
        parameters=list(parameters.values()), **arguments
    )
    for grads in reference.gradients(scale):
        for name, parameter in parameters.items():
            (parameter * paddle.to_tensor(grads[name])).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        if callable(arguments["learning_rate"]):
            arguments["learning_rate"].step()
        yield {name: parameter.numpy() for name, parameter in parameters.items()}


def _steps(case, scale):
    """Yield each step's rate and clipped gradients, for peers that lack Paddle's own classes."""
    for t, grads in enumerate(reference.gradients(scale), 1):
        rate = reference.rate_at(case.options["learning_rate"], t)
        yield rate, reference.clipped(grads, case.options.get("grad_clip"), scale)


def _renamed(case, **names):
    return {theirs: case.options[ours] for theirs, ours in names.items() if ours in case.options}


def from_optax(case, scale):
    options = {"weight_decay": 0.0} | _renamed(
        case, b1="beta1", b2="beta2", weight_decay="weight_decay"
    )
    weights = reference.initial_weights()
    state = optax.lion(0.0).init(weights)
    for rate, grads in _steps(case, scale):
        updates, state = optax.lion(rate, **options).update(grads, state, weights)
        weights = optax.apply_updates(weights, updates)
        yield weights


def from_torch(case, scale):
    tensors = {name: torch.tensor(weight) for name, weight in reference.initial_weights().items()}
    same = ["weight_decay", "momentum", "nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn"]
    muon = torch.optim.Muon(
        [tensors["tall"], tensors["wide"]],
        **_renamed(case, eps="ns_epsilon", **{name: name for name in same}),
    )
    adamw = torch.optim.AdamW(
        [tensors["bias"]],
        betas=(case.options.get("beta1", 0.9), case.options.get("beta2", 0.999)),
        weight_decay=muon.defaults["weight_decay"],
        **_renamed(case, eps="epsilon"),
    )
    for rate, grads in _steps(case, scale):
        for name, tensor in tensors.items():
            tensor.grad = torch.tensor(grads[name])
        # Its Newton-Schulz iteration casts to bfloat16, which would leave two digits to compare.
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            for optimizer in muon, adamw:
                optimizer.param_groups[0]["lr"] = rate
                optimizer.step()
        yield {name: tensor.numpy().copy() for name, tensor in tensors.items()}


def lbfgs(options):
    """Yield the point on Rosenbrock's function after each call of ``step``."""
    x = paddle.create_parameter([len(ROSENBROCK_START)], "float64")
    x.set_value(np.array(ROSENBROCK_START))
    optimizer = paddle.optimizer.LBFGS(parameters=[x], **options)

    def closure():
        optimizer.clear_grad()
        loss = (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
        loss.backward()
        return loss

    for _ in range(LBFGS_STEPS):
        optimizer.step(closure)
        yield x.numpy()


def main():
    jax.config.update("jax_enable_x64", True)
    paddle.set_default_dtype("float64")
    # This kernel exists for float32 only.
    clip = paddle.nn.clip.clip_by_norm
    paddle.nn.clip.clip_by_norm = lambda x, max_norm: clip(x.cast("float32"), max_norm).cast(
        x.dtype
    )
    recordings = {name: list(lbfgs(options)) for name, options in LBFGS_CASES.items()}
    for case in reference.CASES:
        if case.id not in NOT_RECORDED:
            run = {"Lion": from_optax, "Muon": from_torch}.get(case.optimizer, from_paddle)
            recordings[case.id] = [reference.flatten(run(case, s)) for s in reference.SCALES]
    np.savez_compressed(Path(__file__).with_name("optimizers.npz"), **recordings)


if __name__ == "__main__":
    main()
