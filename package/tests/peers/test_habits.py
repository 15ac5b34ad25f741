"""What programs written for PyTorch or Paddle expect of optimizers, scalers and samplers."""

import io

import numpy as np
import paddle
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import oarlock as ol
from tests.processes import python

LIBRARIES = {"torch": torch, "paddle": paddle}
each_library = pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)


def ones(library):
    if library is torch:
        return torch.nn.Parameter(torch.ones(2))
    return paddle.create_parameter(
        [2], "float32", default_initializer=paddle.nn.initializer.Constant(1)
    )


@pytest.mark.parametrize("listed", ["decaying", "exempt"])
def test_a_decay_filter_on_paddles_own_names_works_with_named_parameters(listed):
    layer = paddle.nn.Linear(1, 1)
    for parameter in layer.parameters():
        parameter.set_value(np.ones(parameter.shape, np.float32))
    decays = {
        "decaying": lambda name: name in [layer.weight.name],
        "exempt": lambda name: name not in [layer.bias.name],
    }[listed]
    optimizer = ol.optimizer.AdamW(
        0.5, parameters=layer.named_parameters(), weight_decay=1.0, apply_decay_param_fun=decays
    )
    optimizer.apply_gradients((p, np.zeros(p.shape)) for p in layer.parameters())
    assert (layer.weight.item(), layer.bias.item()) == (0.5, 1)


@each_library
@pytest.mark.parametrize("set_to_zero", [False, True])
def test_a_gradient_in_main_grad_is_used_and_cleared(library, set_to_zero):
    weight = ones(library)
    optimizer, weight.main_grad = ol.optimizer.SGD(0.25, [weight]), library.ones([2])
    for _ in range(2):
        optimizer.step()
        optimizer.clear_grad(set_to_zero)
    assert weight.tolist() == [0.75, 0.75]


def test_muon_gives_a_linear_layer_one_gain_in_both_frameworks():
    gradient, moves = np.random.default_rng(0).standard_normal((16, 4), np.float32), []
    for weight, turn in (
        (torch.nn.Linear(4, 16).weight, np.array),
        (paddle.nn.Linear(4, 16).weight, np.transpose),
    ):
        before = np.array(weight.tolist())
        optimizer = ol.optimizer.Muon(1.0, [weight], 0.0, ns_dtype="float32")
        optimizer.apply_gradients([(weight, turn(gradient))])
        moves.append(turn(np.array(weight.tolist()) - before))
    np.testing.assert_allclose(*moves, atol=1e-5)
    assert 1.3 < np.linalg.norm(moves[0], 2) < 2.5  # the gain of 2, on singular values near 1


@each_library
def test_the_scaler_knows_whether_backward_went_through_the_scaled_loss(library):
    weight, scaler = ones(library), ol.amp.GradScaler(init_loss_scaling=1024)
    optimizer, loss = ol.optimizer.SGD(0.25, [weight]), weight.sum()
    scaler.scale(loss)
    loss.backward()
    with pytest.raises(RuntimeError, match="not scaled"):
        scaler.step(optimizer)
    optimizer.clear_grad()
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    assert weight.tolist() == [0.75, 0.75]


@each_library
def test_gradients_that_gather_while_the_scale_changes_are_right(library):
    weights, scaler = [ones(library), ones(library)], ol.amp.GradScaler(incr_every_n_steps=1)
    often, rarely = (ol.optimizer.SGD(1.0, [weight]) for weight in weights)
    for step in range(4):
        scaler.scale(weights[0].sum() + weights[1].sum()).backward()
        for optimizer in [often, rarely] if step in (0, 3) else [often]:
            scaler.step(optimizer)
            optimizer.clear_grad()
        scaler.update()
    assert [weight.tolist() for weight in weights] == [[-3, -3]] * 2


LOADERS = {
    "sampler": lambda: {"sampler": ol.io.RandomSampler(range(12), generator=1), "batch_size": 2},
    "batches": lambda: {"batch_sampler": ol.io.BatchSampler(range(12), None, True, 2, generator=1)},
    "ranks": lambda: {"batch_sampler": ol.io.DistributedBatchSampler(range(12), 1, 2, 1, True)},
}


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated", "ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("options", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("done", [1, 2, 5])
def test_a_stateful_loader_resumes_in_a_later_epoch(options, workers, done):
    def loader():
        return StatefulDataLoader(range(12), num_workers=workers, collate_fn=list, **options())

    first, second = loader(), loader()
    list(first)
    running = iter(first)
    for _ in range(done):
        next(running)
    second.load_state_dict(first.state_dict())
    assert [list(second), list(second)] == [list(running), list(first)]


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_a_stateful_loader_replays_a_sampler_that_has_no_state():
    def loader():
        batches = ol.io.BatchSampler(sampler=torch.utils.data.SequentialSampler(range(6)))
        return StatefulDataLoader(range(6), batch_sampler=batches, collate_fn=list)

    first, second = loader(), loader()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert list(second) == [[1], [2], [3], [4], [5]]


@pytest.mark.parametrize("seed", ["import torch; torch.manual_seed", "import paddle; paddle.seed"])
def test_ranks_that_seed_only_their_framework_get_one_order(seed):
    program = f"""
import oarlock as ol, warnings
early = ol.io.RandomSampler(range(24))
{seed}(3)
warnings.simplefilter("error")
for sampler in ol.io.RandomSampler(range(24)), ol.io.RandomSampler(range(24)), early:
    print(list(sampler))
"""
    first, second = (python("-c", program, RANK=rank, WORLD_SIZE="2") for rank in "01")
    assert first == second
    assert len(set(first.splitlines())) == 3


def test_a_process_group_gives_the_rank_where_no_variable_does(tmp_path):
    (tmp_path / "spawned.py").write_text(f"""
import torch, oarlock as ol
def main(rank):
    torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
    open(f"{tmp_path}/{{rank}}", "w").write(str(list(ol.io.DistributedBatchSampler(range(4), 2))))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
""")
    python(tmp_path / "spawned.py")
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["[[0, 1]]", "[[2, 3]]"]


def test_a_negated_view_is_saved_with_its_sign():
    ol.save(torch.tensor([1 + 2j]).conj().imag, file := io.BytesIO())
    assert ol.load(io.BytesIO(file.getvalue())).tolist() == [-2]


def test_a_filter_that_exempts_all_of_paddles_parameters_is_not_overruled():
    bias = ones(paddle)
    with pytest.warns(UserWarning, match="matched no parameter"):
        optimizer = ol.optimizer.AdamW(
            1.0, parameters={"bias": bias}, apply_decay_param_fun=lambda name: "bias" not in name
        )
    optimizer.apply_gradients([(bias, np.zeros(2))])
    assert bias.tolist() == [1, 1]


def test_a_negated_view_is_read_with_its_sign_or_refused():
    view = torch.tensor([-1j, -2j]).conj().imag
    assert ol.to_tensor(view).tolist() == [1, 2]
    ol.save(torch.tensor([1j]).conj(), file := io.BytesIO())
    assert ol.load(io.BytesIO(file.getvalue())).tolist() == [-1j]
    assert ol.io.WeightedRandomSampler(view, 1).weights.tolist() == [1, 2]
    with pytest.raises(ValueError, match="resolve_neg"):
        ol.Parameter(view)


def test_a_clip_sums_repeated_16_bit_rows_without_overflow():
    gradient = torch.sparse_coo_tensor(
        [[1, 1]], [6e4, 6e4], [2], dtype=torch.float16, check_invariants=True
    )
    ((_, clipped),) = ol.nn.ClipGradByNorm(2.0)([(None, gradient)])
    assert clipped.tolist() == [0, 2]
