import pytest

import oarlock as ol
from oarlock.ir import Operation


def test_stop_gradient_is_the_attribute_and_backward_obeys_it():
    w = ol.Parameter([2.0])
    inner = w * w
    op, loss = inner.get_defining_op(), inner * w
    op.set_attribute("stop_gradient", [True])
    assert inner.stop_gradient
    loss.backward(retain_graph=True)
    assert w.grad.item() == 4

    w.clear_grad()
    inner.stop_gradient = False
    assert op.attribute("stop_gradient") == [False]
    loss.backward()
    assert w.grad.item() == 12


def test_each_result_has_its_own_flag():
    op = Operation(
        "split", [ol.Parameter([1.0])], [([1], "float32"), ([1], "float32"), ([], "int64")]
    )
    first, second, _ = op.results()
    second.stop_gradient = True
    assert (first.stop_gradient, op.attribute("stop_gradient")) == (False, [False, True, True])
    with pytest.raises(ValueError, match="one bool for each result"):
        op.set_attribute("stop_gradient", [True])
    with pytest.raises(TypeError, match="int64"):
        op.set_attribute("stop_gradient", [True, True, False])
    assert not first.stop_gradient


def test_an_operation_with_no_results_has_no_stop_gradient():
    op = Operation("log", [ol.ones([2])], attributes={"level": 1})
    assert str(op) == '() = "log" (%0) {level:1} : (2xf32) -> ()'
    with pytest.raises(ValueError, match="\"log\" has no attribute 'stop_gradient'; it has level"):
        op.attribute("stop_gradient")


def test_the_operator_prints_with_its_attributes_and_types():
    x, w = ol.ones([2, 3, 4], "bfloat16"), ol.Parameter(ol.ones([4, 5], "bfloat16"))
    assert str(ol.matmul_with_flatten(x, w, 2).get_defining_op()) == (
        '(%2) = "matmul_with_flatten" (%0, %1) '
        "{stop_gradient:[false],x_num_col_dims:2,y_num_col_dims:1} : "
        "(2x3x4xbf16, 4x5xbf16) -> 2x3x5xbf16"
    )


def test_a_stopped_operation_shows_its_operands_but_does_not_keep_them():
    x = ol.ones([2])
    op = (x + ol.ones([3, 1])).get_defining_op()
    assert str(op) == '(%2) = "add" (%0, %1) {stop_gradient:[true]} : (2xf32, 3x1xf32) -> 3x2xf32'
    assert op.operands()[0] is x
    assert not isinstance(op.operands()[1], ol.Tensor)


def test_an_attribute_of_ones_own_does_not_disturb_backward():
    w = ol.Parameter([1.0])
    loss = w.sum()
    loss.get_defining_op().set_attribute("note", "mine")
    with pytest.raises(ValueError, match="derived from 'axis'"):
        loss.get_defining_op().set_attribute("axis", (1,))
    loss.backward()
    assert (w.grad.item(), loss.get_defining_op().attribute("note")) == (1, "mine")
