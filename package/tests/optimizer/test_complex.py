"""Complex arrays as parameters, which are updated as pairs of reals."""

import copy

import numpy as np
import pytest
from scipy import sparse

import oarlock as ol
from oarlock.optimizer import SGD, Adam, Momentum, Muon
from tests.optimizer.common import assert_identical


def noise(shape, seed, dtype=np.complex128):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return np.array(real + 1j * imaginary, dtype)


LAYOUTS = {
    "C": np.copy,
    "F": lambda z: z.copy("F"),
    "strided": lambda z: np.stack([z, z], -1)[..., 0],
    "reversed": lambda z: z[..., None][::-1].copy()[::-1][..., 0],
}


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("shape", [(), (0,), (3, 2)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_steps_as_its_two_parts_do(layout, shape, dtype):
    z = LAYOUTS[layout](noise(shape, 0, dtype))
    parts = [z.real.copy(), z.imag.copy()]
    ours, reference = Adam(0.1, parameters={"z": z}), Adam(0.1, parameters=parts)
    for step, arrange in enumerate(LAYOUTS.values(), 1):
        gradient = noise(shape, step, dtype)
        ours.apply_gradients({"z": arrange(gradient)})
        reference.apply_gradients([gradient.real.copy(), gradient.imag.copy()])
    assert_identical([z.real, z.imag], parts)


GRADIENT = np.array([[0, 0], [1 + 2j, -3j], [0, 0]])
FORMS = {
    "complex64": GRADIENT.astype(np.complex64),
    "big-endian": GRADIENT.astype(">c16"),
    "list": GRADIENT.tolist(),
    "rows": ol.SparseRows([1, 1], [[1, -3j], [2j, 0]]),
    "csr": sparse.csr_array(GRADIENT),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_gradient_of_any_form_acts_by_its_values(form):
    z = np.zeros((3, 2), complex)
    SGD(1.0, [z]).apply_gradients([(z, FORMS[form])])
    assert z.tolist() == (-GRADIENT).tolist()


def test_sparse_rows_become_dense():
    assert FORMS["rows"].to_dense(3).tolist() == GRADIENT.tolist()


def test_a_real_gradient_has_no_imaginary_part():
    z = np.zeros(2, complex)
    optimizer = SGD(1.0, z)
    for gradient in np.array([1.0, 2.0]), [1, 2], ol.SparseRows([1], [4.0]):
        optimizer.apply_gradients([(z, gradient)])
    assert z.tolist() == [-2, -8]


@pytest.mark.parametrize(
    "gradient", [np.ones((3, 2)), np.ones(2, complex), np.ones((3, 2), complex)]
)
def test_a_gradient_must_have_the_complex_shape(gradient):
    z = np.zeros(3, complex)
    optimizer = SGD(1.0, {"z": z})
    optimizer.apply_gradients({"z": np.zeros(3, complex)})
    with pytest.raises(ValueError, match=r"parameter z has shape .* not fit \[3\]"):
        optimizer.apply_gradients({"z": gradient})
    assert not z.any()


@pytest.mark.parametrize("form", FORMS)
def test_a_real_parameter_refuses_a_complex_gradient(form):
    with pytest.raises(TypeError, match="real numbers"):
        SGD(1.0, {"w": np.zeros((3, 2))}).apply_gradients({"w": FORMS[form]})


def test_the_norm_of_a_clip_is_that_of_the_complex_vector():
    z, w = np.zeros((), complex), np.zeros(())
    SGD(13.0, [z, w], grad_clip=ol.nn.ClipGradByGlobalNorm(1.0)).apply_gradients([3 + 4j, 12.0])
    np.testing.assert_allclose([z, w], [-3 - 4j, -12], rtol=1e-15)


def test_its_state_follows_copies_checkpoints_and_rows():
    z = np.zeros(2, complex)
    optimizer = Momentum(1.0, 0.5, {"z": z})
    optimizer.apply_gradients({"z": np.array([2j, 4])})
    z, optimizer = copy.deepcopy((z, optimizer))
    optimizer.set_state_dict(optimizer.state_dict())
    assert optimizer.state_of(z)["velocity"].tolist() == [[0, 2], [4, 0]]
    grown = np.zeros(3, complex)
    optimizer.replace_parameter(z, grown, rows=[1, 0, -1])
    optimizer.apply_gradients({"z": np.zeros(3, complex)})
    assert grown.tolist() == [-2, -1j, 0]


def test_muon_orthogonalizes_the_matrix_whose_rows_hold_the_pairs():
    z, gradient = np.zeros((3, 4), complex), noise((3, 4), 0)
    w = np.zeros((3, 8))
    Muon(0.1, [z]).apply_gradients([gradient])
    Muon(0.1, [w]).apply_gradients([gradient.view(float)])
    assert_identical(z.view(float), w)
