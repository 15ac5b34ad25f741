"""Optimizers on PyTorch's tensors."""

import copy
import weakref

import numpy as np
import pytest
import torch

import oarlock as ol
from tests.optimizer.common import assert_identical, each_optimizer, normal
from tests.processes import python

DTYPES = {
    torch.float64: ol.float64,
    torch.float32: ol.float32,
    torch.float16: ol.float16,
    torch.bfloat16: ol.bfloat16,
}


def ones(*shape, dtype=None):
    return torch.nn.Parameter(torch.ones(shape, dtype=dtype))


def as_torch(array, dtype=torch.float32):
    return torch.tensor(array.astype(np.float64), dtype=dtype)


def transformer(dtype):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = torch.nn.Sequential(torch.nn.Embedding(20, 16), encoder, torch.nn.Linear(16, 20))
    model[2].weight = model[0].weight
    return model.to(dtype)


def train(model, optimizer, steps):
    tokens = torch.randint(20, (4, 9), generator=torch.Generator().manual_seed(1))
    losses = []
    for _ in range(steps):
        model.zero_grad()
        scores = model(tokens[:, :-1]).double()
        loss = torch.nn.functional.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_a_transformer_follows_torchs_adamw_for_100_steps(dtype):
    ours, theirs = transformer(dtype), transformer(dtype)
    # Attention's key bias has a gradient of pure rounding error, which a tiny epsilon magnifies.
    optimizer = ol.optimizer.AdamW(1e-3, epsilon=1e-4, parameters=ours.named_parameters())
    losses = train(ours, optimizer, 100)
    train(theirs, torch.optim.AdamW(theirs.parameters(), 1e-3, eps=1e-4), 100)
    assert losses[-1] < losses[0] / 4
    tolerance = 100 * torch.finfo(dtype).eps  # one rounding in each step
    torch.testing.assert_close(
        ours.state_dict(), theirs.state_dict(), rtol=tolerance, atol=tolerance
    )


def test_bfloat16_keeps_the_small_updates_that_torch_drops():
    exact, ours, theirs = map(transformer, [torch.float32, torch.bfloat16, torch.bfloat16])
    start = train(exact, torch.optim.AdamW(exact.parameters(), 1e-4), 100)
    ends = [
        train(ours, ol.optimizer.AdamW(1e-4, parameters=ours.parameters()), 100)[-1],
        train(theirs, torch.optim.AdamW(theirs.parameters(), 1e-4), 100)[-1],
    ]
    gain = ours[1].layers[1].norm2.weight, theirs[1].layers[1].norm2.weight
    assert (gain[1] == 1).all()
    want = exact[1].layers[1].norm2.weight
    assert (want - 1).abs().max() > 2**-7
    torch.testing.assert_close(gain[0].float(), want, rtol=2**-8, atol=0)
    assert abs(ends[0] - start[-1]) < abs(ends[1] - start[-1]) / 4


def assert_as_arrays(cls, dtype):
    shapes = [(5, 3), (67,), (), (0, 2)]
    arrays = normal(shapes, 0, DTYPES[dtype])
    tensors = [torch.nn.Parameter(as_torch(array, dtype)) for array in arrays]
    plain, held = cls(0.01, parameters=arrays), cls(0.01, parameters=tensors)
    for step in range(3):
        gradients = normal(shapes, step + 1, DTYPES[dtype])
        plain.apply_gradients(zip(arrays, gradients, strict=True))
        for tensor, gradient in zip(tensors, gradients, strict=True):
            tensor.grad = as_torch(gradient, dtype)
        held.step()
    assert [t.tolist() for t in tensors] == [a.astype(np.float64).tolist() for a in arrays]
    assert_identical(held.state_dict(), plain.state_dict())


@each_optimizer
def test_every_optimizer_gives_what_it_gives_on_arrays(cls):
    assert_as_arrays(cls, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_gives_what_it_gives_on_arrays(dtype):
    assert_as_arrays(ol.optimizer.AdamW, dtype)


def test_lbfgs_finds_a_minimum():
    x = ones(2, dtype=torch.float64)
    optimizer = ol.optimizer.LBFGS(parameters=[x], line_search_fn="strong_wolfe")

    def closure():
        optimizer.clear_grad()
        loss = (x[0] - 3) ** 2 + 10 * (x[1] + x[0]) ** 2
        loss.backward()
        return loss

    ol.interop.TorchOptimizer(optimizer).step(closure)
    assert x.tolist() == pytest.approx([3, -3], abs=1e-5)


def test_each_step_reads_a_gradient_whatever_became_of_its_address_layout_and_type():
    p, expected = ones(2, 3), np.ones((2, 3))
    optimizer = ol.optimizer.SGD(1.0, parameters=[p])
    base = torch.arange(24.0)
    gradients = [
        base[:6].view(2, 3),
        base[6:12].view(2, 3),
        base[6:12].view(3, 2).t(),
        base[6].expand(2, 3),
        base.view(4, 6)[::2, ::2],
        base[:6].view(2, 3).to_sparse(),
        base[:6].view(2, 3).half(),
        torch._neg_view(base[:6].view(2, 3)),
        base[:6].view(2, 3).clone().requires_grad_(),
        np.ones((2, 3)),
        base[:6].view(2, 3),
    ]
    for gradient in gradients:
        optimizer.apply_gradients([(p, gradient)])
        expected -= np.array(torch.as_tensor(gradient).to_dense().tolist())
        assert p.tolist() == expected.tolist()
    p.grad = torch.complex(p, p).detach().conj().imag
    optimizer.step()
    assert p.tolist() == (2 * expected).tolist()
    with pytest.raises(ValueError, match="does not fit"):
        optimizer.apply_gradients([(p, base[:6].view(3, 2))])


def test_a_cleared_gradient_is_freed_at_once():
    p = ones(3)
    optimizer = ol.optimizer.SGD(0.1, parameters=[p])
    for _ in range(2):
        memory = np.ones(3, np.float32)
        p.grad, alive = torch.from_numpy(memory), weakref.ref(memory)
        del memory
        optimizer.step()
        assert alive() is not None
        optimizer.clear_grad()
        assert alive() is None


@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_embedding_gradients(lazy):
    ours = torch.nn.Embedding(6, 3, sparse=True)
    theirs = copy.deepcopy(ours)
    theirs.sparse = lazy
    reference = torch.optim.SparseAdam if lazy else torch.optim.Adam
    optimizers = [
        ol.optimizer.Adam(0.1, epsilon=1e-12, parameters=ours.parameters(), lazy_mode=lazy),
        reference(theirs.parameters(), 0.1, eps=1e-12),
    ]
    for rows in [1, 1, 2], [4, 2], [0, 5, 1, 5]:
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            model.zero_grad()
            model(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.weight, theirs.weight)


def test_channels_last_weights_even_if_converted_in_mid_run():
    ours = torch.nn.Conv2d(3, 4, 3)
    theirs, images = copy.deepcopy(ours), torch.randn(2, 3, 5, 5)
    optimizers = [
        ol.optimizer.Momentum(0.01, parameters=ours.parameters()),
        torch.optim.SGD(theirs.parameters(), 0.01, momentum=0.9),
    ]
    for step in range(4):
        if step == 2:
            ours.to(memory_format=torch.channels_last)
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            model.zero_grad()
            model(images).square().mean().backward()
            optimizer.step()
    assert not ours.weight.is_contiguous()
    torch.testing.assert_close(ours.weight, theirs.weight)


def test_a_frozen_parameter_neither_moves_nor_decays_until_it_is_thawed():
    p = ones(1)
    optimizer = ol.optimizer.AdamW(0.5, parameters=[p], weight_decay=0.5)
    p.sum().backward()
    p.requires_grad_(False)
    optimizer.step()
    optimizer.apply_gradients([(p, torch.ones(1))])
    assert p.item() == 1
    p.requires_grad_()
    optimizer.step()
    assert p.item() == pytest.approx(0.25)


def test_a_plain_tensor_that_takes_no_gradients_is_updated_like_an_array():
    p = torch.ones(1)
    ol.optimizer.SGD(0.5, parameters=[p]).apply_gradients([(p, torch.ones(1))])
    assert p.item() == 0.5


@pytest.mark.parametrize(
    "replace",
    [
        lambda p: setattr(p, "data", p.data.clone()),
        lambda p: setattr(p, "data", p.data.double()),
        lambda p: p.share_memory_(),
        lambda p: torch.utils.swap_tensors(p, torch.nn.Parameter(p.detach().clone())),
    ],
)
def test_replaced_storage_is_noticed_and_the_state_is_kept(replace):
    p = ones(2)
    optimizer = ol.optimizer.Momentum(1.0, momentum=0.5, parameters=[p])
    optimizer.apply_gradients([(p, torch.ones(2))])
    replace(p)
    optimizer.apply_gradients([(p, torch.ones(2))])
    assert p.tolist() == [-1.5, -1.5]


def test_storage_that_was_released_is_refused():
    p = ones(2)
    optimizer = ol.optimizer.SGD(1.0, parameters=[p])
    optimizer.apply_gradients([(p, torch.ones(2))])
    p.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        optimizer.apply_gradients([(p, torch.ones(2))])


def test_a_step_between_forward_and_backward_is_an_error():
    p, unused = ones(2), ones(2)
    optimizer = ol.optimizer.SGD(0.1, parameters=[p, unused])
    p.sum().backward()
    stale, sound = (p * p).sum(), (unused * unused).sum()
    optimizer.step()
    sound.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_minimize_uses_the_gradients_of_a_backward_pass():
    p, q = ones(1), ones(1)
    optimizer = ol.optimizer.SGD(0.25, parameters={"p": p, "q": q})
    loss = (p + q).sum()
    with pytest.raises(RuntimeError, match=r"loss.backward\(\) first"):
        optimizer.minimize(loss)
    loss.backward()
    _, pairs = optimizer.minimize(loss, no_grad_set={"q"})
    assert (p.item(), q.item(), len(pairs)) == (0.75, 1, 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_step_may_be_called_from_compiled_code(wrapped):
    p = ones(2)
    optimizer = ol.optimizer.SGD(0.25, parameters=[p])
    optimizer = ol.interop.TorchOptimizer(optimizer) if wrapped else optimizer

    @torch.compile(backend="eager")
    def train_step():
        (p * p).sum().backward()
        optimizer.step()
        p.grad = None

    for _ in range(3):
        train_step()
    assert p.tolist() == [0.125, 0.125]


def test_a_copied_optimizer_updates_the_copied_tensors():
    p = ones(1)
    optimizer = ol.optimizer.Momentum(1.0, momentum=0.5, parameters=[p])
    optimizer.apply_gradients([(p, torch.ones(1))])
    twin, other = copy.deepcopy((p, optimizer))
    other.apply_gradients([(twin, torch.ones(1))])
    assert (p.item(), twin.item()) == (0, -1.5)


@pytest.mark.parametrize(
    ("parameters", "error", "message"),
    [
        (lambda: [ones(2) * 2], ValueError, "computed from others"),
        (lambda: [ones(2), np.ones(2)], TypeError, "mixes torch tensors"),
        (lambda: [torch.ones(2, dtype=torch.int64)], TypeError, "not int64"),
        (lambda: [torch.ones(2, device="meta")], ValueError, "no memory"),
        (lambda: torch.nn.Linear(2, 2), TypeError, r"model.parameters\(\)"),
    ],
)
def test_bad_parameters_are_refused(parameters, error, message):
    with pytest.raises(error, match=message):
        ol.optimizer.SGD(0.1, parameters=parameters())


ON_TORCHS_THREADS = """
import os, torch, oarlock as ol
from oarlock._runtime import pool

def stepped(threads):
    ol.set_num_threads(threads)
    p = torch.from_numpy(start.copy())
    opt = ol.optimizer.AdamW(parameters=[p], grad_clip=ol.nn.ClipGradByGlobalNorm(1.0))
    opt.apply_gradients([(p, torch.from_numpy(start * 2))])
    return p.numpy().tobytes()

torch.set_num_threads(2)
start = torch.linspace(1, 2, 10**6).numpy()
expected = stepped(2)
assert pool._queue is None, "the pool was started"
if not os.fork():
    os._exit(stepped(2) != expected)
assert os.wait()[1] == 0 and stepped(1) == expected != start.tobytes()
"""


def test_a_large_step_runs_on_torchs_threads_but_not_after_a_fork():
    python("-c", ON_TORCHS_THREADS)


def test_oarlock_imports_no_framework_of_its_own_accord():
    script = (
        "import sys, numpy as np, oarlock as ol\n"
        "w = np.ones(2, 'f'); ol.optimizer.SGD(0.1, [w]).apply_gradients([(w, w.copy())])\n"
        "print(sorted(sys.modules.keys() & {'torch', 'paddle', 'mpi4py'}))"
    )
    assert python("-c", script) == "[]"


def test_the_functional_kernels_keep_the_check_for_in_place_changes():
    w = torch.ones(2, requires_grad=True)
    loss, moments = (w * w).sum(), {"moment1": torch.zeros(2), "moment2": torch.zeros(2)}
    ol.optimizer.functional.adam_(w, torch.ones(2), step=1, **moments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
