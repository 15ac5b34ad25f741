"""Steps that the GPU itself decides on: those with a clip by norm, or with a scaler."""

import numpy as np
import pytest

import oarlock as ol
from oarlock._runtime import cuda_launch, devices, uploads
from oarlock.nn import ClipGradByGlobalNorm, ClipGradByNorm
from oarlock.optimizer import SGD, Adam, AdamW, Lamb, Muon
from tests.gpu.pairs import SHAPES, Pair, each_home, fetch, put
from tests.optimizer.common import assert_identical, each_dtype, each_optimizer, normal, train


@each_optimizer
def test_every_optimizer_is_clipped_as_on_the_cpu(cls):
    Pair(cls, grad_clip=ClipGradByGlobalNorm(0.5)).train().assert_agree()


@each_dtype
@pytest.mark.parametrize("clip", [ClipGradByGlobalNorm, ClipGradByNorm])
@each_home
def test_each_type_is_clipped_as_on_the_cpu(clip, dtype, offload):
    Pair(Adam, dtype, grad_clip=clip(0.5), offload=offload).train([0]).assert_agree()


@each_home
def test_groups_may_clip_in_different_ways(offload):
    clips = [ClipGradByGlobalNorm(0.5), ClipGradByNorm(0.25), None, ClipGradByGlobalNorm(0.125)]

    def groups(weights):
        return [{"params": [w], "grad_clip": c} for w, c in zip(weights, clips, strict=True)]

    Pair(SGD, shapes=[(5,)] * 4, arrange=groups, offload=offload).train().assert_agree()


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 1e30), (np.float64, 1e200)])
def test_a_gradient_whose_squares_overflow_is_clipped_to_the_norm(dtype, size):
    weight = put(np.zeros(2, dtype))
    optimizer = SGD(1.0, [weight], grad_clip=ClipGradByGlobalNorm(5.0))
    optimizer.apply_gradients([(weight, put(np.array([3 * size, 4 * size], dtype)))])
    np.testing.assert_allclose(fetch(weight), [-3, -4], rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("cls", [Adam, Lamb, Muon])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@each_home
def test_a_step_that_is_not_finite_is_skipped_and_reported_at_the_next_read(cls, bad, offload):
    pair = Pair(cls, grad_clip=ClipGradByGlobalNorm(0.5), offload=offload).train([0])
    gradients = normal(SHAPES, 1)
    gradients[0][-1] = bad
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="skipped a step"):
            pair.cpu.apply_gradients(zip(pair.host, gradients, strict=True))
        pair.gpu.apply_gradients(zip(pair.device, map(put, gradients), strict=True))
    with pytest.warns(RuntimeWarning, match="skipped 2 steps") as caught:
        assert pair.gpu.skipped_steps == 2
    assert caught[0].filename == __file__
    pair.train([1]).assert_agree()


@each_home
def test_a_scaler_skips_and_backs_off_as_on_the_cpu(offload):
    results = []
    for place in "cpu", "gpu":
        weight = ol.Parameter(devices.move(np.ones(3, np.float16), place))
        optimizer = SGD(0.25, [weight], offload=offload)
        scaler = ol.amp.GradScaler(init_loss_scaling=4.0, decr_every_n_nan_or_inf=1)
        for scaled, value in (True, 1.0), (True, np.inf), (False, 1.0), (True, 1.0):
            value = scaler.scale(value) if scaled else value
            weight.grad = devices.move(np.full(3, value, np.float16), place)
            if scaled:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
        results.append([weight.numpy(), optimizer.state_dict(), scaler.state_dict()])
    assert_identical(results[1], results[0])
    assert results[1][0].tolist() == [0.25] * 3
    assert results[1][1]["skipped_steps"] == 1


@pytest.mark.parametrize(
    ("cls", "clip", "launches"),
    [
        (AdamW, None, 1),
        (AdamW, ol.nn.ClipGradByValue(1.0), 1),
        (AdamW, ClipGradByGlobalNorm(1.0), 4),
        (AdamW, ClipGradByNorm(1.0), 4),
        (Lamb, None, 4),
        (Lamb, ClipGradByGlobalNorm(1.0), 6),
    ],
)
def test_a_step_takes_few_launches_and_reads_nothing_back(cls, clip, launches, monkeypatch):
    weights, launched, targets = list(map(put, normal([(2,)] * 4, 0))), [], set()
    optimizer = cls(0.1, parameters=weights, grad_clip=clip)
    launch, move = cuda_launch.launch, devices.move
    monkeypatch.setattr(cuda_launch, "launch", lambda *given: launched.append(launch(*given)))
    monkeypatch.setattr(devices, "move", lambda a, place: targets.add(place) or move(a, place))
    monkeypatch.setattr(devices, "fence", lambda: lambda: pytest.fail("the host waited"))
    train(optimizer, weights, [0], put)
    monkeypatch.setattr(uploads.Uploads, "wait", lambda self: pytest.fail("the host waited"))
    train(optimizer, weights, [1], put)
    monkeypatch.undo()
    assert len(launched) == 2 * launches
    assert "cpu" not in targets
