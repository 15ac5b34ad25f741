"""The clips, called on (parameter, gradient) pairs."""

import numpy as np
import pytest
from scipy import sparse

import oarlock as ol

CLIPS = [
    ol.nn.ClipGradByValue(2.0, -1.0),
    ol.nn.ClipGradByNorm(2.5),
    ol.nn.ClipGradByGlobalNorm(6.5),
]
#: What each makes of the gradients [3, -4] and [12], whose norms are 5, 12 and together 13.
RESULTS = [([2, -1], [2]), ([1.5, -2], [2.5]), ([1.5, -2], [6])]
CASES = list(zip(CLIPS, RESULTS, strict=True))


@pytest.mark.parametrize(("clip", "expected"), CASES, ids=repr)
@pytest.mark.parametrize("dtype", [ol.float64, ol.float32, ol.float16, ol.bfloat16])
@pytest.mark.parametrize("kind", [np.array, ol.to_tensor])
def test_it_returns_clipped_copies_of_the_same_kind(clip, expected, dtype, kind):
    gradients = [kind(np.array(each, dtype)) for each in ([3, -4], [12], [100])]
    parameters = [ol.Parameter(np.zeros(each.shape)) for each in gradients]
    parameters[2].need_clip = False
    pairs = clip(iter([*zip(parameters, gradients, strict=True), (parameters[0], None)]))
    assert [id(parameter) for parameter, _ in pairs] == list(map(id, parameters))
    assert [gradient.tolist() for _, gradient in pairs] == [*expected, [100]]
    assert {(type(each), each.dtype) for _, each in pairs} == {
        (type(gradients[0]), np.dtype(dtype))
    }
    assert gradients[0].tolist() == [3, -4]


@pytest.mark.parametrize(("clip", "expected"), CASES, ids=repr)
def test_a_repeated_sparse_row_is_added_up_first(clip, expected):
    sparse = ol.SparseRows([2, 0, 2], np.array([[-1.0], [3.0], [-3.0]]))
    (_, rows), (_, scalar) = clip([(np.zeros((3, 1)), sparse), (np.zeros(()), np.array(12.0))])
    assert (rows.rows.tolist(), rows.values.ravel().tolist()) == ([0, 2], expected[0])
    assert [scalar.item()] == expected[1]


def test_a_norm_cannot_overflow_and_one_that_is_not_finite_changes_nothing():
    clip = ol.nn.ClipGradByGlobalNorm(1.0)
    assert clip([(None, np.array([3e200, 4e200]))])[0][1] == pytest.approx([0.6, 0.8])
    assert clip([(None, np.array([np.inf, 4]))])[0][1].tolist() == [np.inf, 4]


def test_an_optimizer_refuses_a_clip_whose_call_it_would_not_run():
    class Own(ol.nn.ClipGradByNorm):
        def __call__(self, params_grads):
            return params_grads

    with pytest.raises(TypeError, match="own __call__"):
        ol.optimizer.SGD(0.1, [np.zeros(1)], grad_clip=Own(1.0))


def test_repeated_16_bit_rows_are_summed_without_overflow():
    gradient = ol.SparseRows([1, 1], np.float16([[6e4], [6e4]]))
    ((_, clipped),) = ol.nn.ClipGradByNorm(2.0)([(None, gradient)])
    assert (clipped.values.dtype, clipped.to_dense(2).tolist()) == (np.float16, [[0], [2]])


def test_a_scipy_matrix_is_clipped_as_its_rows():
    gradient = sparse.csr_array([[0.0, 0.0], [3.0, -4.0]])
    ((_, clipped),) = ol.nn.ClipGradByNorm(2.5)([(None, gradient)])
    assert clipped.to_dense(2).tolist() == [[0, 0], [1.5, -2]]
