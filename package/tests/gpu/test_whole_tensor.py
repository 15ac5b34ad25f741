"""Muon, LBFGS and GradScaler on a GPU do what they do on the CPU."""

import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer._newton_schulz import NewtonSchulz
from tests import failing
from tests.gpu.pairs import Pair, each_home, put
from tests.optimizer.common import normal, train

SHAPES = [(5, 3), (4,), (2, 6)]


def placed(place, dtype):
    return [ol.Parameter(ol.to_tensor(w, place=place)) for w in normal(SHAPES, 0, dtype)]


def flat(parameters):
    return np.concatenate([p.numpy().astype(np.float64).ravel() for p in parameters])


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(("dtype", "error"), [(ol.float64, 1e-12), (ol.float32, 1e-3)], ids=str)
def test_muon_with_a_scaler_mixes_its_two_rules(dtype, error, offload):
    def run(place):
        parameters, scaler = placed(place, dtype), ol.amp.GradScaler()
        optimizer = ol.optimizer.Muon(0.01, parameters, ns_steps=2, offload=offload)
        for step, spoiler in enumerate([1, np.inf, 1]):
            for parameter, gradient in zip(parameters, normal(SHAPES, step, dtype), strict=True):
                parameter.grad = ol.to_tensor(scaler.scale(gradient * spoiler), place=place)
            if step == 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert (optimizer.skipped_steps, scaler.scale(1.0)) == (1, 2**15)
        return flat(parameters)

    # Float32 parameters iterate in bfloat16, whose products each device may round its own way.
    np.testing.assert_allclose(run("gpu"), run("cpu"), rtol=0, atol=error)


@pytest.mark.parametrize(("dtype", "error"), [(ol.float64, 1e-10), (ol.bfloat16, 2**-6)], ids=str)
def test_lbfgs_continues_a_cpu_run(dtype, error):
    def stepped(parameters, state=None):
        options = {"history_size": 3, "line_search_fn": "strong_wolfe", "weight_decay": 0.5}
        optimizer = ol.optimizer.LBFGS(max_iter=4, parameters=parameters, **options)
        if state:
            optimizer.set_state_dict(state)

        def closure():
            loss = sum(((p.astype("float64") - 1) ** 4).sum() for p in parameters)
            loss.backward()
            return loss

        optimizer.step(closure)
        return optimizer.state_dict()

    here = placed("cpu", dtype)
    state = stepped(here)
    there = [ol.Parameter(ol.to_tensor(p.numpy(), place="gpu")) for p in here]
    stepped(here, state)
    stepped(there, state)
    assert there[0].place != "cpu"
    np.testing.assert_allclose(flat(there), flat(here), rtol=0, atol=error)


@each_home
@pytest.mark.parametrize("limit", [2**28, 200], ids=["one batch", "several"])
def test_muon_takes_like_matrices_together(limit, offload, monkeypatch):
    from oarlock._engine import cpu, cuda

    monkeypatch.setattr(cuda.CudaExecutor, "batch_bytes", limit)
    monkeypatch.setattr(cpu.CpuExecutor, "batch_bytes", 0)  # the reference takes them singly
    stacks, iterate = [], NewtonSchulz.__call__
    monkeypatch.setattr(
        NewtonSchulz, "__call__", lambda *given: stacks.append(len(given[1])) or iterate(*given)
    )
    shapes = [(3, 4), (4, 3), (3, 4), (5,), (3, 2, 2), (3, 4), (4, 3), (3, 4)]
    pair = Pair(ol.optimizer.Muon, ol.float64, shapes, offload=offload).train([0])
    assert max(stacks) == (4 if limit > 200 else 2)
    gradients = normal(shapes, 1, ol.float64)
    gradients[2] = None
    pair.step(gradients).assert_agree()


@each_home
@pytest.mark.parametrize("clip", [None, ol.nn.ClipGradByGlobalNorm(1.0)], ids=["plain", "clipped"])
def test_muon_changes_nothing_if_a_later_matrix_runs_out_of_memory(clip, offload, monkeypatch):
    pair = Pair(ol.optimizer.Muon, shapes=SHAPES, grad_clip=clip, offload=offload).train([0])
    with monkeypatch.context() as patch:
        failing.at_call(patch, NewtonSchulz, "__call__", 2, MemoryError)
        with pytest.raises(MemoryError):
            train(pair.gpu, pair.device, [1], put)
    pair.assert_agree()
    pair.train([1]).assert_agree()


def test_lbfgs_takes_memory_only_for_the_pairs_that_it_has():
    x = ol.Parameter(ol.to_tensor([3.0, -1.0, 2.0], place="gpu"))
    optimizer = ol.optimizer.LBFGS(0.1, max_iter=4, parameters=[x])

    def closure():
        loss = (x**4).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert len(optimizer._descent.history.products) == 3
    assert len(optimizer._descent.history.moves) == 4
