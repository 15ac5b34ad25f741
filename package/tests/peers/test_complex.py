"""Complex parameters are updated as pairs of reals, as torch updates them."""

import pytest
import torch

import oarlock as ol

FORMS = {
    "dense": torch.clone,
    "conjugate view": lambda gradient: gradient.conj().resolve_conj().conj(),
    "sparse rows": lambda gradient: gradient.to_sparse(1),
    "sparse elements": torch.Tensor.to_sparse,
}


@pytest.mark.parametrize("given", [False, True], ids=["held", "given"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_complex_gradient_gives_torch_s_result(form, given):
    torch.manual_seed(0)
    start = torch.randn(4, 3, dtype=torch.complex128)
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    optimizer = ol.optimizer.AdamW(0.1, parameters=[ours])
    reference = torch.optim.AdamW([theirs], 0.1)
    for _ in range(3):
        theirs.grad = torch.randn_like(start)
        reference.step()
        if given:
            optimizer.apply_gradients([(ours, FORMS[form](theirs.grad))])
        else:
            ours.grad = FORMS[form](theirs.grad)
            optimizer.step()
    tolerance = 16 * torch.finfo(torch.float64).eps
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def test_a_complex_array_steps_as_a_complex_tensor_does():
    torch.manual_seed(0)
    theirs = torch.nn.Parameter(torch.randn(4, 3, dtype=torch.complex128))
    ours = theirs.detach().numpy().copy()
    optimizer = ol.optimizer.AdamW(0.1, parameters=[ours])
    reference = torch.optim.AdamW([theirs], 0.1)
    for form in FORMS.values():
        theirs.grad = torch.randn_like(theirs)
        reference.step()
        optimizer.apply_gradients([form(theirs.grad)])
    tolerance = 16 * torch.finfo(torch.float64).eps
    torch.testing.assert_close(torch.from_numpy(ours), theirs, rtol=tolerance, atol=tolerance)


def test_a_parameter_that_is_a_conjugate_view_is_refused():
    with pytest.raises(ValueError, match="resolve_conj"):
        ol.optimizer.SGD(parameters=[torch.ones(2, dtype=torch.complex64).conj()])
