"""What only a real card can show. pytest collects this file only when `gpu_suite.py` names it."""

import doctest
from pathlib import Path

import cupy
import numpy as np
import pytest

import oarlock as ol
from tests.gpu.pairs import assert_near, each_home
from tests.optimizer.common import normal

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
