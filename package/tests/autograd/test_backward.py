import gc
import sys
import threading
import weakref

import numpy as np
import pytest

import oarlock as ol
from oarlock.autograd import backward


def test_gradients_add_up_over_uses_and_passes():
    w = ol.Parameter([2.0])
    for _ in range(2):
        h = w * w
        (h * w + h).backward()
    assert w.grad.tolist() == [2 * (12 + 4)]
    assert h.grad is None


def test_a_chain_of_20000_operations():
    y = w = ol.Parameter([0.0])
    for _ in range(20000):
        y = y + w
    y.backward(retain_graph=True)
    assert w.grad.item() == 20001
    del y  # freeing the chain must not recurse either


def test_a_16_bit_gradient_is_rounded_once_however_often_it_is_used():
    w = ol.Parameter(ol.ones([1], "bfloat16"))
    ol.concat([w] * 1024).backward()
    assert w.grad.item() == 1024


def test_a_loss_that_is_wholly_stopped_is_an_error():
    w = ol.Parameter([1.0])
    with ol.no_grad():
        paused = w * 2
    for loss in paused, w.detach() * 2, ol.ones([1]), w > 0:
        with pytest.raises(RuntimeError, match="stop_gradient=True"):
            loss.backward()


def test_a_second_pass_needs_retain_graph():
    w, other = ol.Parameter([3.0]), ol.Parameter([1.0])
    loss = w * w
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        (loss + other).backward()
    assert (w.grad.item(), other.grad) == (12, None)


@pytest.mark.parametrize(
    "view", [lambda w: w, lambda w: w.T, lambda w: w[:1], lambda w: w.detach()]
)
def test_a_write_between_forward_and_backward_is_an_error(view):
    w, x = ol.Parameter([[1.0, 2.0]]), ol.Parameter([1.0])
    loss = view(w) * x
    w.set_value([[5.0, 6.0]])
    with pytest.raises(RuntimeError, match='"multiply" needs was overwritten'):
        loss.backward()
    assert w.grad is x.grad is None


def test_an_overwritten_result_or_index_is_an_error():
    w, rows = ol.Parameter([1.0, 2.0]), ol.to_tensor([0])
    power, picked = ol.exp(w), w[rows]
    power.set_value([0, 0])
    rows[0] = 1
    for loss in power, picked:
        with pytest.raises(RuntimeError, match="overwritten"):
            loss.backward()


def test_a_write_that_no_gradient_reads_is_allowed():
    w = ol.Parameter([[1.0]])
    loss = ol.to_tensor([[3.0]]) @ w + w
    w.set_value([[9.0]])
    loss.backward()
    assert w.grad.item() == 4


def test_a_numpy_operand_may_be_reused_before_backward():
    w, batch = ol.Parameter([1.0]), np.array([2.0], np.float32)
    loss = w * batch
    batch[0] = 100
    loss.backward()
    assert w.grad.item() == 2


def test_gradients_share_no_memory():
    a, b, seed = ol.Parameter([1.0]), ol.Parameter([1.0]), np.ones(1, np.float32)
    (a + b).backward(seed)
    np.asarray(a.grad)[0] = 5
    assert (b.grad.item(), seed[0]) == (1, 1)


def test_an_assigned_gradient_is_added_to_but_not_modified():
    w, mine = ol.Parameter([1.0]), np.array([10.0])
    w.grad = mine
    w.backward()
    assert (w.grad.item(), mine[0]) == (11, 10)


def test_stop_at_stops_leaves_and_inner_values():
    a, b, c = (ol.Parameter([2.0]) for _ in range(3))
    inner = a * a
    backward(inner * b * c + a, stop_at=[inner, b])
    assert (a.grad.item(), b.grad, c.grad.item()) == (1, None, 8)


def test_a_computed_tensor_can_be_made_a_leaf():
    x = ol.ones([2]) * 3
    x.stop_gradient = False
    (x * x).backward()
    assert x.grad.tolist() == [6, 6]


def test_a_scaled_pass_marks_the_loss():
    loss = ol.Parameter([1.0]).sum()
    assert not loss._backward_done
    (loss * 1024).backward()
    assert loss._backward_done


def test_a_seed_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"grad_tensor must have shape \[2\]"):
        ol.Parameter([1.0, 2.0]).backward([1.0])


def test_no_grad_nests_decorates_and_stays_in_its_thread():
    w, seen = ol.Parameter([1.0]), []

    @ol.no_grad()
    def paused():
        with ol.no_grad():
            pass
        thread = threading.Thread(target=lambda: seen.append((w * 2).stop_gradient))
        thread.start()
        thread.join()
        return w * 2

    assert (paused().stop_gradient, seen, (w * 2).stop_gradient) == (True, [False], False)


def test_a_loss_that_is_kept_holds_no_activations():
    hidden = ol.exp(ol.Parameter([1.0]))
    loss, alive = hidden.sum(), weakref.ref(hidden._data)
    del hidden
    loss.backward()
    assert alive() is None


def test_memory_stays_flat_over_10000_steps_with_no_cycle_collector():
    layer, x = ol.nn.Linear(2, 2), np.ones((1, 2), np.float32)

    def train(steps):
        for _ in range(steps):
            ol.tanh(layer(x)).sum().backward()
            layer.bias.set_value(layer.bias - 0.01 * layer.bias.grad)
            layer.clear_gradients()
        return sys.getallocatedblocks()

    gc.disable()
    try:
        before, after = train(2000), train(10000)
    finally:
        gc.enable()
    assert after - before < 1000  # one object left by each step would be 10,000


def test_a_step_between_forward_and_backward_is_an_error():
    w = ol.Parameter([1.0])
    optimizer = ol.optimizer.SGD(0.1, parameters=[w])
    first, second = w * w, w * w
    optimizer.minimize(first)
    with pytest.raises(RuntimeError, match="optimizer step"):
        second.backward()


@pytest.mark.parametrize(
    "through",
    [
        lambda batch: batch,
        lambda batch: ol.reshape(batch, [2, 2]),
        lambda batch: ol.reshape(batch, [4]).reshape([2, 2]),
        lambda batch: ol.transpose(batch, [0, 1]),
        lambda batch: ol.cast(batch, "float32"),
        lambda batch: ol.concat([batch]),
        lambda batch: ol.sum(batch[None], axis=0),
        lambda batch: ol.nn.functional.relu(batch),
    ],
)
def test_refilling_a_batchs_buffer_does_not_change_its_gradient(through):
    batch, w = np.array([[1, 2], [3, 4]], np.float32), ol.Parameter(np.ones((2, 2), np.float32))
    given = through(batch)
    loss = (w * given).sum()
    batch[...] = 9
    loss.backward()
    assert w.grad.tolist() == [[1, 2], [3, 4]]
