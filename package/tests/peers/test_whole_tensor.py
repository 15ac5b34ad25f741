"""LBFGS, Muon and GradScaler on PyTorch's and Paddle's tensors."""

import numpy as np
import paddle
import pytest
import torch

import oarlock as ol

LEAVES = {
    "torch": lambda values, dtype: torch.tensor(values).to(getattr(torch, dtype)).requires_grad_(),
    "paddle": lambda values, dtype: paddle.to_tensor(values, dtype, stop_gradient=False),
}


@pytest.mark.parametrize("name", LEAVES)
def test_lbfgs_takes_the_same_path_as_torchs(name):
    def path(x, make):
        optimizer = make(x, max_iter=5, max_eval=99, history_size=4, line_search_fn="strong_wolfe")

        def closure():
            loss = (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
            if isinstance(optimizer, torch.optim.LBFGS):
                optimizer.zero_grad()
            loss.backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(5)]

    start = [-1.25, 1.0, -0.5, 0.75, 2.0]
    ours = path(
        LEAVES[name](start, "float64"), lambda x, **o: ol.optimizer.LBFGS(parameters=x, **o)
    )
    theirs = path(LEAVES["torch"](start, "float64"), lambda x, **o: torch.optim.LBFGS([x], **o))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_lbfgs_resumes_as_a_torch_optimizer():
    def end(resumes):
        x = LEAVES["torch"]([2.0, -1.0], "float64")

        def closure():
            loss = (x**4).sum()
            loss.backward()
            return loss

        first, second = (
            ol.interop.TorchOptimizer(ol.optimizer.LBFGS(0.5, 3, parameters=[x])) for _ in range(2)
        )
        first.step(closure)
        second.load_state_dict(first.state_dict())
        (second if resumes else first).step(closure)
        return x.tolist()

    assert end(resumes=True) == end(resumes=False)


@pytest.mark.parametrize("shape", [(96, 96), (256, 64), (32, 200)])
def test_muon_in_bfloat16_is_about_as_exact_as_torchs(shape):
    gradient = torch.from_numpy(np.random.default_rng(0).standard_normal(shape))

    def step(make, dtype):
        weight = torch.zeros(shape, dtype=dtype, requires_grad=True)
        weight.grad = gradient.to(dtype)
        make(weight).step()
        return weight.detach()

    exact = step(lambda w: ol.optimizer.Muon(1.0, [w]), torch.float64)
    ours = step(lambda w: ol.optimizer.Muon(1.0, [w]), torch.float32)
    theirs = step(lambda w: torch.optim.Muon([w], 1.0), torch.float32)
    assert (ours - exact).norm() < 2 * (theirs - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("name", LEAVES)
@pytest.mark.parametrize("by_hand", [False, True])
def test_the_scaler_steps_their_tensors(name, by_hand):
    weight, scaler = LEAVES[name]([3.0], "float32"), ol.amp.GradScaler()
    optimizer = ol.optimizer.SGD(0.25, [weight])
    scaler.scale((weight * weight).sum()).backward()
    if by_hand:
        scaler.unscale_(optimizer)
        assert weight.grad.item() == 6
    scaler.step(optimizer)
    assert weight.item() == 1.5


def test_their_float16_gradients_are_unscaled_by_the_step_alone():
    weight, scaler = LEAVES["torch"]([3.0], "float16"), ol.amp.GradScaler(init_loss_scaling=2**15)
    optimizer, scaled = ol.optimizer.SGD(0.25, [weight]), scaler.scale(weight.sum())
    assert scaled.item() == 3 * 2**15
    scaled.backward()
    with pytest.raises(ValueError, match="float16"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert weight.item() == 2.75
