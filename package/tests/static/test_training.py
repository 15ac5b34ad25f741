import copy

import numpy as np
import pytest

import oarlock as ol
from oarlock import nn, static
from oarlock.nn import functional as F

run = static.Executor().run


@pytest.mark.parametrize(
    ("dtype", "sparse"), [("float32", False), ("bfloat16", False), ("float32", True)]
)
def test_static_and_eager_training_give_the_same_weights(dtype, sparse):
    ol.seed(0)
    model = nn.Sequential(nn.Embedding(6, 4, sparse=sparse), nn.ReLU(), nn.Linear(4, 3))
    twin = copy.deepcopy(model.to(dtype=dtype))
    eager = ol.optimizer.AdamW(0.05, parameters=model.parameters())
    with static.program_guard(program := static.Program()):
        scores = twin(static.data("ids", [None], "int64"))
        loss = F.cross_entropy(scores, static.data("labels", [None], "int64"))
        ol.optimizer.AdamW(0.05).minimize(loss)

    losses = []
    for step in range(60):
        ids = np.arange(6 + step % 4) % 6
        expected = F.cross_entropy(model(ids), ids % 3)
        eager.minimize(expected)
        eager.clear_grad()
        losses += run(program, {"ids": ids, "labels": ids % 3}, [loss])
        assert losses[-1] == expected.item()
    np.testing.assert_equal(twin.state_dict(), model.state_dict())
    assert losses[-1] < losses[0] / 2


@pytest.fixture
def two_losses():
    a, b = ol.Parameter([1.0]), ol.Parameter([1.0])
    with static.program_guard(program := static.Program()):
        losses = [(w * static.data(name, [1])).sum() for w, name in [(a, "x"), (b, "y")]]
        trains = [ol.optimizer.SGD(0.5).minimize(loss) for loss in losses]
    return program, a, b, losses, trains


def test_fetching_one_minimize_leaves_the_other_weights_and_needs_only_its_feed(two_losses):
    program, a, b, losses, trains = two_losses
    assert run(program, {"x": [4]}, [losses[0], trains[0], a]) == [4, -1]
    assert run(program, {"x": [4], "y": [2]}, [trains[0], losses[1]]) == [2]
    assert (a.item(), b.item()) == (-3, 1)


def test_without_pruning_everything_runs_or_nothing_does(two_losses):
    program, a, b, losses, _ = two_losses
    with pytest.raises(ValueError, match="feed has no 'y'"):
        run(program, {"x": [4]}, [losses[0]])
    run(program, {"x": [4], "y": [2]})
    assert (a.item(), b.item()) == (-1, 0)


def test_a_test_clone_and_a_pruned_run_do_not_train(two_losses):
    program, a, b, losses, _ = two_losses
    run(program.clone(for_test=True), {"x": [4], "y": [2]}, losses)
    run(program, {"x": [4]}, losses[0], use_prune=True)
    assert (a.item(), b.item()) == (1, 1)


def test_two_optimizers_on_one_parameter_both_see_its_old_value():
    w = ol.Parameter([1.0])
    with static.program_guard(program := static.Program()):
        first, second = w * w, w * w
        ol.optimizer.SGD(0.25).minimize(first)
        ol.optimizer.SGD(0.25).minimize(second)
    run(program)
    assert w.item() == 0


def test_backward_and_apply_gradients_let_a_program_change_the_gradient():
    w = ol.Parameter([1.0])
    with static.program_guard(program := static.Program()):
        optimizer = ol.optimizer.SGD(0.25)
        optimizer.apply_gradients([(p, g * 4) for p, g in optimizer.backward(w * w)])
    run(program.clone(for_test=True))
    run(program)
    assert w.item() == -1
