"""Small Paddle jobs, to run once on Paddle's own optimizers and once on oarlock.paddle."""

import numpy as np
import paddle

import oarlock.paddle

OURS, THEIRS = oarlock.paddle, paddle.optimizer
#: For each class but LBFGS, options that reach all of its state.
OPTIONS = {
    "SGD": {},
    "Momentum": {"momentum": 0.8, "use_nesterov": True},
    "Adam": {"beta1": 0.8, "beta2": 0.9, "amsgrad": True},
    "AdamW": {"beta2": 0.95},
    "Adamax": {"beta1": 0.8},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "Adadelta": {"rho": 0.9},
    "RMSProp": {"momentum": 0.5, "centered": True},
    "ASGD": {"batch_num": 3},
    "Rprop": {"etas": (0.4, 1.3)},
    "NAdam": {"momentum_decay": 0.01},
    "RAdam": {"beta2": 0.9},
    "Lamb": {"lamb_weight_decay": 0.1},
}
# Paddle's float64 kernels hold their options in float32.
TOLERANCE = 10 * np.finfo(np.float32).eps
#: Its Adam takes 1 - beta2 from that, which at 0.999 is off by 1e-5. These are exact in float32.
BETAS = {"beta1": 0.875, "beta2": 0.9921875}
X = np.random.default_rng(0).normal(size=(16, 4))
Y = X[:, :1] * X[:, 1:2]


def model(dtype="float64", *, attributes=False, rename=False):
    """Return the same small network each time, with the same names unless it is renamed."""
    attr, decay = paddle.ParamAttr, paddle.regularizer
    first = attr(learning_rate=0.5, regularizer=decay.L1Decay(0.02)) if attributes else None
    second = attr(need_clip=False, regularizer=decay.L2Decay(0.3)) if attributes else None
    with paddle.utils.unique_name.guard():
        for _ in range(9 * rename):
            paddle.nn.Linear(1, 1)
        linear = paddle.nn.Linear
        network = paddle.nn.Sequential(linear(4, 5, first), paddle.nn.Tanh(), linear(5, 1, second))
    random = np.random.default_rng(1)
    for parameter in network.parameters():
        parameter.set_value(random.normal(0, 0.5, parameter.shape).astype(np.float32))
    network.to(dtype=dtype)  # its astype leaves the parameters as they are
    assert {each.dtype for each in network.parameters()} == {getattr(paddle, dtype)}
    return network


def loss_of(network):
    """Return the loss, computed in float64, since a CPU has few kernels for 16 bits."""
    first, bias, second, last = (each.astype("float64") for each in network.parameters())
    hidden = (paddle.to_tensor(X) @ first + bias).tanh()
    return (hidden @ second + last - paddle.to_tensor(Y)).square().mean()


def train(network, optimizer, steps=4):
    for _ in range(steps):
        loss_of(network).backward()
        optimizer.step()
        optimizer.clear_grad()
        if isinstance(rate := optimizer._learning_rate, paddle.optimizer.lr.LRScheduler):
            rate.step()
    return weights(network)


def weights(network):
    return np.concatenate([each.astype("float64").numpy().ravel() for each in network.parameters()])


def run(job, library):
    with paddle.utils.unique_name.guard():  # Paddle numbers its accumulators through the process
        return job(library)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=TOLERANCE, atol=TOLERANCE)


def assert_same_run(job, reference=None):
    """Check a job on our classes against itself, or another that means the same, on Paddle's."""
    ours = run(job, OURS)
    assert np.isfinite(ours).all()
    assert_close(ours, run(reference or job, THEIRS))
    return ours


def groups_of(network, first, second):
    return [
        {"params": network[0].parameters(), **first},
        {"params": network[2].parameters(), **second},
    ]
