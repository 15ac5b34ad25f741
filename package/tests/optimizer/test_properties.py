"""What holds for every optimizer."""

import copy
import pickle

import numpy as np
import pytest

import oarlock as ol
from tests.optimizer import recorded, reference, resume
from tests.optimizer.common import (
    OPTIMIZERS,
    assert_identical,
    each_element_wise,
    each_optimizer,
    normal,
    train,
    trained,
)
from tests.processes import python

SHAPES = [(130, 131), (67,), (), (0, 3), (3, 4, 5)]  # the first is more than one chunk
CASES = [case for case in reference.CASES if hasattr(ol.optimizer, case.optimizer)]


def path(case, scale, dtype=np.float64):
    weights = {
        name: ol.Parameter(weight.astype(dtype), name)
        for name, weight in reference.initial_weights().items()
    }
    options = reference.arguments(case, scale, ol)
    optimizer = getattr(ol.optimizer, case.optimizer)(parameters=weights.values(), **options)
    history = []
    for gradients in reference.gradients(scale):
        for name, gradient in gradients.items():
            weights[name].grad = gradient.astype(dtype)
        optimizer.step()
        if not isinstance(options["learning_rate"], float):
            options["learning_rate"].step()
        history.append({name: weight.numpy() for name, weight in weights.items()})
    return reference.flatten(history)


def test_every_optimizer_has_a_reference():
    assert {cls.__name__ for cls in OPTIMIZERS} == {case.optimizer for case in CASES}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_it_follows_the_reference_and_the_peer(case):
    for index, scale in enumerate(reference.SCALES):
        ours = path(case, scale)
        exact = reference.flatten(reference.trajectory(case, scale))
        assert reference.update_error(ours, exact) <= 1e-12
        if case.id not in recorded.NOT_RECORDED:
            peer = recorded.recordings()[case.id][index]
            assert reference.update_error(ours, peer) <= recorded.accuracy(case)


@each_optimizer
def test_float32_follows_the_reference_to_its_rounding(cls):
    case = next(case for case in CASES if case.id == f"{cls.__name__}-default")
    exact = reference.flatten(reference.trajectory(case, 1.0))
    bound = 4 * reference.STEPS * np.finfo(np.float32).eps * np.abs(exact).max()
    if cls is ol.optimizer.Muon:  # test_muon.py has its default, which iterates in bfloat16
        case = case._replace(options=case.options | {"ns_dtype": "float32"})
    np.testing.assert_allclose(path(case, 1.0, np.float32), exact, rtol=0, atol=bound)


@each_optimizer
@pytest.mark.parametrize("dtype", [ol.float16, ol.bfloat16], ids=str)
def test_16_bit_weights_are_the_float32_run_rounded(cls, dtype):
    narrow = normal(SHAPES, 0, dtype)
    wide = [weight.astype(np.float32) for weight in narrow]
    optimizer = cls(0.01, parameters=wide)
    train(optimizer, wide, arrange=lambda gradient: gradient.astype(dtype).astype(np.float32))
    optimizer = cls(0.01, parameters=narrow)
    for step in range(3):
        gradients = [gradient.astype(dtype) for gradient in normal(SHAPES, 100 + step)]
        optimizer.apply_gradients(zip(narrow, gradients, strict=True))
    assert_identical(narrow, [weight.astype(dtype) for weight in wide])


@each_optimizer
def test_the_thread_count_changes_nothing(cls):
    shapes, before, results = [(300, 301), *[(40, 9)] * 70], ol.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            ol.set_num_threads(threads)
            results.append(trained(cls, normal(shapes, 0), grad_clip=ol.nn.ClipGradByGlobalNorm(1)))
    finally:
        ol.set_num_threads(before)
    assert_identical(results[1], results[0])
    assert_identical(results[2], results[0])


def spaced(array):
    wider = np.full((*array.shape, 2), 7, array.dtype)
    wider[..., 0] = array
    return wider[..., 0]


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


LAYOUTS = {
    "plain": lambda array: array,
    "fortran": lambda array: array.copy("F"),
    "spaced": spaced,
    "reversed": lambda array: np.flip(np.flip(array).copy()) if array.ndim else array,
    "unaligned": unaligned,
}


@each_optimizer
@pytest.mark.parametrize("setup", ["float32", "stochastic"])
def test_the_memory_layout_changes_nothing(cls, setup):
    dtype, options = resume.SETUPS[setup]
    expected = trained(cls, normal(SHAPES, 0, dtype), **options)
    for of_weights in LAYOUTS.values():
        for of_gradients in LAYOUTS.values():
            weights = [of_weights(weight) for weight in normal(SHAPES, 0, dtype)]
            train(cls(0.01, parameters=weights, **options), weights, arrange=of_gradients)
            assert_identical(weights, expected)


@each_optimizer
def test_grouping_changes_nothing(cls):
    clip, weights = ol.nn.ClipGradByGlobalNorm(1.0), normal(SHAPES, 0)
    groups = [{"params": weights[:1]}, {"params": weights[1:], "learning_rate": 1}]
    train(cls(0.01, parameters=groups, grad_clip=clip), weights)
    assert_identical(weights, trained(cls, normal(SHAPES, 0), grad_clip=clip))


def sparse_gradient(step, shape):
    random = np.random.default_rng(step)
    rows = random.integers(shape[0], size=150)
    return ol.SparseRows(rows, random.standard_normal((150, *shape[1:]), np.float32))


@each_optimizer
@pytest.mark.parametrize("layout", ["plain", "fortran", "spaced"])
def test_a_sparse_gradient_equals_its_dense_form(cls, layout):
    shape, clip = (700, 5, 7), ol.nn.ClipGradByGlobalNorm(1.0)
    sparse, dense = (LAYOUTS[layout](normal([shape], 0)[0]) for _ in range(2))
    first, second = (cls(0.01, parameters=[w], grad_clip=clip) for w in (sparse, dense))
    for step in range(3):
        gradient = sparse_gradient(step, shape)
        first.apply_gradients([(sparse, gradient)])
        second.apply_gradients([(dense, gradient.to_dense(shape[0]))])
    assert_identical([sparse, first.state_dict()], [dense, second.state_dict()])


@each_element_wise
@pytest.mark.parametrize("layout", ["plain", "fortran"])
def test_lazy_mode_steps_the_listed_rows_and_no_others(cls, layout):
    shape = (400, 170)
    start, gradient = normal([shape], 0)[0], sparse_gradient(0, shape)
    rows, table = np.unique(gradient.rows), LAYOUTS[layout](start.copy())
    listed = start[rows]
    lazy, dense = cls(0.01, parameters=[table], lazy_mode=True), cls(0.01, parameters=[listed])
    for _ in range(2):
        lazy.apply_gradients([(table, gradient)])
        dense.apply_gradients([(listed, gradient.to_dense(shape[0])[rows])])
    start[rows] = listed
    assert_identical(table, start)


@each_optimizer
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_continues_as_the_original_does(cls, clone):
    weights = normal(SHAPES, 0)
    optimizer = cls(0.01, parameters=weights)
    train(optimizer, weights)
    copied = clone((optimizer, weights))
    assert_identical(train(*copied, range(3, 5)), train(optimizer, weights, range(3, 5)))


def test_a_new_process_resumes_bit_for_bit(tmp_path):
    runs = [resume.Run(*choice) for choice in resume.RUNS]
    for run in runs:
        ol.save(run.advance(range(3)), tmp_path / run.name)
    python("-m", resume.__name__, tmp_path)
    for run in runs:
        assert_identical(ol.load(tmp_path / run.name), run.advance(range(3, 7)))
