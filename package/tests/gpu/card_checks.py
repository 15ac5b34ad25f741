"""What only a real card can show. pytest collects this file only when `gpu_suite.py` names it."""

import doctest
import gc
import importlib
from pathlib import Path

import cupy
import numpy as np
import pytest

import oarlock as ol
from oarlock.optimizer.functional import adamw_
from tests.gpu.pairs import assert_near, each_home
from tests.optimizer.common import normal
from tests.processes import python

SIZE = 3_000_001


def expected_after(steps, **options):
    weight, gradient = normal([SIZE] * 2, 0)
    optimizer = ol.optimizer.AdamW(0.1, parameters=[weight], **options)
    for _ in range(steps):
        optimizer.apply_gradients([(weight, gradient)])
    return weight


@each_home
@pytest.mark.parametrize("clip", [None, ol.nn.ClipGradByGlobalNorm(1.0)], ids=["plain", "clipped"])
def test_a_step_keeps_its_place_on_a_busy_stream(clip, offload):
    with cupy.cuda.Stream(non_blocking=True):
        weight, values = map(cupy.array, normal([SIZE] * 2, 0))
        gradient, ballast = cupy.zeros_like(weight), cupy.zeros(2**27, np.float32)
        optimizer = ol.optimizer.AdamW(0.1, parameters=[weight], grad_clip=clip, offload=offload)
        for _ in range(3):  # a step on any other stream would meet a gradient of zeros
            for _ in range(100):
                ballast += 1
            gradient[...] = values
            optimizer.apply_gradients([(weight, gradient)])
            gradient.fill(0)
        assert_near(weight, expected_after(3, grad_clip=clip))


def test_a_step_keeps_its_place_on_a_busy_torch_stream():
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        weight, values = (torch.from_numpy(array).cuda() for array in normal([SIZE] * 2, 0))
        weight.grad, ballast = torch.zeros_like(weight), torch.zeros(2**27, device="cuda")
        optimizer = ol.optimizer.AdamW(0.1, parameters=[weight.requires_grad_()])
        for _ in range(3):
            for _ in range(100):
                ballast += 1
            weight.grad.copy_(values)
            optimizer.step()
            weight.grad.zero_()
        assert_near(weight.detach().cpu().numpy(), expected_after(3))


def perceptron(torch):
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 512), torch.nn.LayerNorm(512), torch.nn.Linear(512, 8)
    return torch.nn.Sequential(*layers).double().cuda()


@each_home
def test_a_torch_model_on_a_side_stream_trains_as_under_torchs_own_optimizer(offload):
    torch = pytest.importorskip("torch")
    front = importlib.import_module("oarlock.torch")

    def trained(make):
        model, held = perceptron(torch), []
        optimizer = make(model.parameters())
        for step in range(8):
            model(
                torch.randn(4096, 64, device="cuda", dtype=torch.float64)
            ).square().mean().backward()
            optimizer.step()
            if step % 2:  # so that the next gradients lie elsewhere
                held.append([parameter.grad for parameter in model.parameters()])
            model.zero_grad()
        return list(model.parameters())

    with torch.cuda.stream(torch.cuda.Stream()):
        ours = trained(lambda given: ol.optimizer.AdamW(0.01, parameters=given, offload=offload))
        theirs = trained(lambda given: torch.optim.AdamW(given, 0.01))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)
        swapped = trained(lambda given: front.AdamW(given, 0.01, offload=offload))
        torch.testing.assert_close(swapped, theirs, rtol=0, atol=1e-9)


def test_the_functions_keep_their_place_on_a_busy_torch_stream():
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        weight, gradient = (torch.from_numpy(array).cuda() for array in normal([SIZE] * 2, 0))
        moments = {name: torch.zeros_like(weight) for name in ("moment1", "moment2")}
        ballast = cupy.zeros(2**27, np.float32)
        for step in 1, 2, 3:
            for _ in range(100):  # holds up CuPy's stream, where the update goes
                ballast += 1
            adamw_(weight, gradient, step=step, learning_rate=0.1, **moments)
            seen = weight.clone()
        assert_near(seen.cpu().numpy(), expected_after(3))


def test_the_state_of_torchs_parameters_is_in_torchs_memory():
    torch = pytest.importorskip("torch")
    weight = torch.ones(SIZE, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    gc.collect()
    before, cupy_before = torch.cuda.memory_allocated(), cupy.get_default_memory_pool().used_bytes()
    optimizer = ol.optimizer.AdamW(parameters=[weight])
    optimizer.step()
    assert torch.cuda.memory_allocated() - before >= 8 * SIZE
    assert cupy.get_default_memory_pool().used_bytes() - cupy_before < SIZE
    del optimizer
    assert torch.cuda.memory_allocated() == before


def test_a_step_under_torchs_graph_capture_is_refused_and_changes_nothing():
    torch = pytest.importorskip("torch")
    weight = torch.ones(4, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = ol.optimizer.SGD(0.25, parameters=[weight])
    optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        weight.grad.mul_(1)
        with pytest.raises(RuntimeError, match="cannot be captured"):
            optimizer.step()
    assert (weight.tolist(), optimizer.state_dict()["state"]["0"]["step"]) == ([0.75] * 4, 1)


def test_a_plain_step_on_gradients_that_move_allocates_nothing():
    weights = [cupy.ones((32, 32), np.float32) for _ in range(300)]
    turns = [[(weight, cupy.ones_like(weight)) for weight in weights] for _ in range(2)]
    optimizer = ol.optimizer.SGD(0.125, parameters=weights)
    optimizer.apply_gradients(turns[0])
    with cupy.cuda.using_allocator(lambda size: pytest.fail(f"it asked for {size} bytes")):
        for step in range(7):
            optimizer.apply_gradients(turns[step % 2])
    assert not any(weight.get().any() for weight in weights)


def test_a_second_process_compiles_nothing(tmp_path):
    program = (
        "import sys, oarlock as ol\n"
        "w = ol.Parameter(ol.ones([2], place='gpu'))\n"
        "opt = ol.optimizer.SGD(0.25, [w], grad_clip=ol.nn.ClipGradByGlobalNorm(9.0))\n"
        "opt.apply_gradients([(w, [1.0, 2.0])])\n"
        "print(w.tolist(), 'numba.cuda' in sys.modules)"
    )
    runs = [python("-c", program, OARLOCK_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert runs == ["[0.75, 0.5] True", "[0.75, 0.5] False"]


def test_a_tensor_may_have_more_than_2_to_the_31_elements():
    weight, gradient = (cupy.ones(2**31 + 1001, np.float16) for _ in range(2))
    options = {"grad_clip": ol.nn.ClipGradByGlobalNorm(1e6), "multi_precision": False}
    optimizer = ol.optimizer.SGD(0.25, [weight], **options)
    gradient[-1000:] = 2
    optimizer.apply_gradients([(weight, gradient)])
    gradient[-1] = np.inf
    optimizer.apply_gradients([(weight, gradient)])
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        assert optimizer.skipped_steps == 1
    for part in cupy.array_split(weight[:-1000], 8):
        assert bool((part == 0.75).all())
    assert bool((weight[-1000:] == 0.5).all())


def test_the_examples_of_the_guide_run():
    text = (Path(__file__).parents[3] / "docs/guides/gpu.md").read_text(encoding="utf-8")
    examples = doctest.DocTestParser().get_doctest(text.replace("```", "\n"), {}, "gpu", None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted > 0
    assert failed == 0
