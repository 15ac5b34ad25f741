"""The rules of `oarlock.torch`, beside torch's own, on the cases that torch tests its own with."""

import contextlib
import copy
import inspect
import io
import re
from unittest import mock

import pytest
import torch
from torch.testing._internal.common_optimizers import optim_db

import oarlock as ol
import oarlock.torch
from oarlock._engine import passes
from oarlock._kernels.passes import cpu
from oarlock._runtime.cache import DiskCache

NAMES = [
    *("Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam"),
    *("Rprop", "ASGD", "Adafactor", "Muon"),
]
INFOS = {info.optim_cls.__name__: info for info in optim_db if info.optim_cls.__name__ in NAMES}
#: For each class, options that bring all its state into play.
BUSY = {
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {},
    "SGD": {"momentum": 0.9, "dampening": 0.5},
    "RMSprop": {"momentum": 0.5, "centered": True, "weight_decay": 0.1},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "Adadelta": {},
    "Adamax": {},
    "NAdam": {"weight_decay": 0.1, "decoupled_weight_decay": True},
    "RAdam": {"weight_decay": 0.1},
    "Rprop": {},
    "ASGD": {"t0": 2, "lambd": 0.1},
    "Adafactor": {"weight_decay": 0.1},
    "Muon": {},
    "Lamb": {},
    "Lion": {"weight_decay": 0.1},
}
STEPS = 8  # RAdam adapts from the sixth
#: Each side rounds a few times a step, in an order of its own.
ROUNDINGS = 4 * STEPS
SHAPES = [(5, 7), (19,), (), (2, 3, 4), (6,), (4, 3)]
MATRICES = [(5, 7), (19, 2), (1, 1), (6, 4), (3, 3), (4, 3)]
#: The gradients of the last two are near the usual epsilons, where a misplaced one shows.
SCALES = [1.0, 10.0, 1.0, 0.01, 1e-8, 1e-6]

each_name = pytest.mark.parametrize("name", NAMES)
each_class = pytest.mark.parametrize("name", BUSY)
each_float = pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["f64", "f32"])


def inputs_of(name):
    """Yield each of torch's cases for the CPU, plainly and with each of its implementations."""
    info = INFOS[name]
    flags = [flag for flag in ("foreach", "fused") if flag in info.supported_impls]
    for case in info.optim_inputs_func(device="cpu"):
        yield case.desc, case.kwargs
        for flag in flags:
            yield f"{case.desc} & {flag}", case.kwargs | {flag: True}


def cases(names, wanted=lambda options: True):
    found = [
        pytest.param(name, options, id=f"{name}: {description}")
        for name in names
        for description, options in inputs_of(name)
        if wanted(options)
    ]
    return pytest.mark.parametrize(("name", "options"), found)


@contextlib.contextmanager
def default_dtype(dtype):
    """Have torch keep its step counts and other single numbers in a type."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def in_type(value, dtype):
    """Copy options, with their tensors in a type, since torch does arithmetic in theirs."""
    if isinstance(value, dict):
        return {key: in_type(each, dtype) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(in_type(each, dtype) for each in value)
    return value.to(dtype, copy=True) if isinstance(value, torch.Tensor) else value


def random_tensors(name, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = MATRICES if name == "Muon" else SHAPES
    return [torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes]


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file)


class Run:
    """Some weights, and the gradients of each step, for the class of a name in any module."""

    def __init__(self, module, name, options, dtype, *, grouped=False):
        self.name = name
        self.options = options
        self.dtype = dtype
        self.grouped = grouped
        self.weights = [each.requires_grad_() for each in random_tensors(name, dtype, seed=0)]
        self.steps = 0
        self.optimizer = self.build(module)

    def build(self, module):
        params = self.weights
        if self.grouped:
            params = [{"params": params[:2]}, {"params": []}, {"params": params[2:], "lr": 0.003}]
            if self.name != "Rprop":
                params[2]["weight_decay"] = 0.05
        return getattr(module, self.name)(params, **in_type(self.options, self.dtype.to_real()))

    def gradients(self):
        found = random_tensors(self.name, self.dtype, seed=self.steps)
        found = [scale * each for scale, each in zip(SCALES, found, strict=True)]
        # A lone number that cancelled would have nothing larger to measure its roundings by.
        found[2] = found[2].abs().to(self.dtype)
        if self.steps in (2, 4):  # so that the counts of steps differ
            found[1] = None
        return found

    def train(self, steps=STEPS):
        for _ in range(steps):
            self.steps += 1
            for weight, gradient in zip(self.weights, self.gradients(), strict=True):
                weight.grad = gradient
            self.optimizer.step()
        return self

    def hand_over(self, module):
        saved = through_a_file(self.optimizer.state_dict())
        self.optimizer = self.build(module)
        self.optimizer.load_state_dict(saved)
        return self

    def tensors(self):
        found = {f"weight {at}": weight.detach() for at, weight in enumerate(self.weights)}
        for at, weight in enumerate(self.weights):
            entry = self.optimizer.state.get(weight, {})
            found |= {f"{key} {at}": value.to_dense() for key, value in entry.items()}
        return found


class SparseRun(Run):
    """The gradient of each matrix has three rows, of which two are the same."""

    def gradients(self):
        found = super().gradients()
        for at in 0, 5:
            rows = [[self.steps % 4, 1, self.steps % 4]]
            found[at] = torch.sparse_coo_tensor(
                rows, found[at][:3], found[at].shape, check_invariants=True
            )
        return found


class DensifiedRun(SparseRun):
    def gradients(self):
        return [each if each is None else each.to_dense() for each in super().gradients()]


def roundings_between(ours, theirs):
    """Return the largest difference of each tensor, in roundings of its largest element."""
    actual, expected = ours.tensors(), theirs.tensors()
    assert actual.keys() == expected.keys()
    found = {}
    for key, tensor in expected.items():
        assert actual[key].shape == tensor.shape, key
        if not key.startswith(("step ", "mu", "eta")):  # our single numbers are always float64
            assert actual[key].dtype == tensor.dtype, key
        info = torch.finfo(ours.dtype)
        size = max(tensor.abs().max().item(), info.tiny)
        found[key] = (actual[key] - tensor).abs().max().item() / size / info.eps
    return found


def assert_same(ours, theirs):
    found = roundings_between(ours, theirs)
    assert not {key: count for key, count in found.items() if not count <= ROUNDINGS}


def is_fused(options):
    return bool(options.get("fused"))


def reference_options(name, options):
    """Return the options, less a ``foreach`` that torch refuses beside a tensor."""
    has_tensor = isinstance(options.get("lr"), torch.Tensor)
    refused = name in ("Adam", "AdamW") and has_tensor and options.get("foreach")
    return options | {"foreach": False} if refused else options


@contextlib.contextmanager
def exact_torch(dtype):
    """Have torch work in a type throughout, and in Muon's iteration too."""
    unrounded = mock.patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor.clone())
    with default_dtype(dtype), unrounded:
        yield


ELEMENTWISE = [name for name in NAMES if name != "Muon"]


def test_torch_has_cases_for_every_class_that_both_have():
    assert sorted(INFOS) == sorted(NAMES)
    shared = {name for name in oarlock.torch.__all__ if hasattr(torch.optim, name)}
    assert shared - {"LBFGS"} == set(NAMES)


@each_name
def test_a_signature_starts_with_torchs_own(name):
    theirs = inspect.signature(getattr(torch.optim, name)).parameters.values()
    ours = list(inspect.signature(getattr(oarlock.torch, name)).parameters.values())
    described = [(each.name, each.kind, each.default) for each in ours[: len(theirs)]]
    assert described == [(each.name, each.kind, each.default) for each in theirs]
    assert all(each.kind is each.KEYWORD_ONLY for each in ours[len(theirs) :])


@each_name
def test_groups_and_state_are_torchs_before_a_step(name):
    ours = Run(oarlock.torch, name, BUSY[name], torch.float32, grouped=True)
    theirs = Run(torch.optim, name, BUSY[name], torch.float32, grouped=True)
    assert ours.optimizer.defaults == theirs.optimizer.defaults
    saved = ours.optimizer.state_dict()
    assert saved["param_groups"] == theirs.optimizer.state_dict()["param_groups"]
    torch.testing.assert_close(ours.tensors(), theirs.tensors(), rtol=0, atol=0)


def assert_same_alone_and_across_checkpoints(name, options, dtype):
    ours = Run(oarlock.torch, name, options, dtype).train()
    options = reference_options(name, options)
    assert_same(ours, Run(torch.optim, name, options, dtype).train())
    expected = Run(torch.optim, name, options, dtype, grouped=True).train()
    for first, second in (oarlock.torch, torch.optim), (torch.optim, oarlock.torch):
        run = Run(first, name, options, dtype, grouped=True)
        assert_same(run.train(STEPS // 2).hand_over(second).train(STEPS // 2), expected)


@each_float
@cases(ELEMENTWISE)
def test_torchs_cases(name, options, dtype):
    with default_dtype(dtype):
        assert_same_alone_and_across_checkpoints(name, options, dtype)


@pytest.mark.parametrize("dtype", [torch.complex128, torch.complex64], ids=["c128", "c64"])
@cases([name for name in NAMES if INFOS[name].supports_complex], lambda each: not is_fused(each))
def test_torchs_cases_with_complex_weights(name, options, dtype):
    with default_dtype(dtype.to_real()):
        assert_same_alone_and_across_checkpoints(name, options, dtype)


@each_float
@cases(
    [name for name in NAMES if INFOS[name].supports_sparse],
    lambda each: not (is_fused(each) or each.get("weight_decay")),
)
def test_torchs_cases_with_sparse_gradients(name, options, dtype):
    with default_dtype(dtype), torch.sparse.check_sparse_tensor_invariants():
        expected = SparseRun(torch.optim, name, options, dtype).train()
        assert_same(SparseRun(oarlock.torch, name, options, dtype).train(), expected)
        for first, second in (oarlock.torch, torch.optim), (torch.optim, oarlock.torch):
            run = SparseRun(first, name, options, dtype)
            assert_same(run.train(STEPS // 2).hand_over(second).train(STEPS // 2), expected)


@each_name
def test_a_sparse_gradient_acts_as_a_dense_one_even_where_torch_refuses_it(name):
    with exact_torch(torch.float64):
        ours = SparseRun(oarlock.torch, name, BUSY[name], torch.float64).train()
        assert_same(ours, DensifiedRun(torch.optim, name, BUSY[name], torch.float64).train())


@cases(["Muon"])
def test_muon_in_float64_is_torchs_without_its_rounding_to_bfloat16(name, options):
    with exact_torch(torch.float64):
        assert_same_alone_and_across_checkpoints(name, options, torch.float64)


@cases(["Muon"])
def test_muon_in_float32_differs_from_torchs_by_bfloat16_roundings(name, options):
    """Both iterate in bfloat16, so each is measured against the same run in float32."""
    of_momentum = ROUNDINGS * torch.finfo(torch.float32).eps
    of_weights = options.get("ns_steps", 5) * torch.finfo(torch.bfloat16).eps  # one an iteration
    start = Run(torch.optim, name, options, torch.float32, grouped=True).tensors()
    with exact_torch(torch.float32):
        exact = Run(torch.optim, name, options, torch.float32, grouped=True).train().tensors()
    for first, second in (oarlock.torch, torch.optim), (torch.optim, oarlock.torch):
        for before in STEPS, STEPS // 2:
            run = Run(first, name, options, torch.float32, grouped=True)
            found = run.train(before).hand_over(second).train(STEPS - before).tensors()
            assert found.keys() == exact.keys()
            for key, tensor in exact.items():
                change = (tensor - start.get(key, 0)).abs().max()
                error = (found[key] - tensor).abs().max()
                assert error <= (of_weights if key in start else of_momentum) * change, key


@pytest.mark.parametrize("name", ["NAdam", "ASGD"])
def test_torch_is_less_exact_while_its_single_numbers_are_float32(name):
    with default_dtype(torch.float64):
        exact = Run(torch.optim, name, BUSY[name], torch.float64).train()
    assert_same(Run(oarlock.torch, name, BUSY[name], torch.float64).train(), exact)
    usual = Run(torch.optim, name, BUSY[name], torch.float64).train()
    assert roundings_between(usual, exact)["weight 0"] > 1000 * ROUNDINGS


@each_name
def test_a_scheduler_that_changes_the_rate_and_the_momentum(name):
    runs = [Run(module, name, BUSY[name], torch.float64) for module in (oarlock.torch, torch.optim)]
    with exact_torch(torch.float64):
        for run in runs:
            cycles = not {"momentum", "betas"}.isdisjoint(run.optimizer.defaults)
            scheduler = torch.optim.lr_scheduler.OneCycleLR(
                run.optimizer, 0.1, total_steps=STEPS + 1, cycle_momentum=cycles
            )
            for _ in range(STEPS):
                run.train(1)
                scheduler.step()
    assert_same(*runs)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 1.5}),
        ("SGD", {"dampening": 0.5}),
        ("RMSprop", {"momentum": 1.5}),
        ("Adadelta", {"rho": 1.0}),
        ("Rprop", {"step_sizes": (0, 0.012)}),
        ("Rprop", {"lr": 0}),
        ("ASGD", {"t0": 0, "alpha": 2}),
        ("Adafactor", {"lr": 0.6, "beta2_decay": 0}),
        ("Adafactor", {"eps": (1e-3, 2.0), "d": 1.1}),
    ],
    ids=str,
)
def test_the_ends_of_ranges_that_torchs_cases_leave_out(name, options):
    with default_dtype(torch.float64):
        assert_same_alone_and_across_checkpoints(name, options, torch.float64)


def test_a_momentum_that_is_turned_on_later_starts_undampened():
    modules = oarlock.torch, torch.optim
    runs = [Run(module, "SGD", {"dampening": 0.5}, torch.float64) for module in modules]
    for run in runs:
        assert not run.train(4).optimizer.state
        run.optimizer.param_groups[0]["momentum"] = 0.9
        run.train(4)
    assert_same(*runs)


def test_adagrad_goes_on_writing_to_its_shared_memory():
    runs = [Run(module, "Adagrad", {}, torch.float32) for module in (oarlock.torch, torch.optim)]
    for run in runs:
        run.optimizer.share_memory()
        sums = [entry["sum"] for entry in run.optimizer.state.values()]
        run.train()
        for entry, total in zip(run.optimizer.state.values(), sums, strict=True):
            assert entry["sum"] is total
            assert total.is_shared()
    assert_same(*runs)


def test_the_comparison_notices_a_misplaced_epsilon():
    ours = Run(oarlock.torch, "Adamax", {"eps": 1.01e-8}, torch.float32).train()
    with pytest.raises(AssertionError, match="exp_inf 4"):
        assert_same(ours, Run(torch.optim, "Adamax", {}, torch.float32).train())


def test_lion_is_oarlocks_own():
    ours = Run(oarlock.torch, "Lion", {"betas": (0.5, 0.8), "weight_decay": 0.1}, torch.float32)
    weights = [weight.detach().numpy().copy() for weight in ours.weights]
    own = ol.optimizer.Lion(1e-4, 0.5, 0.8, weights, weight_decay=0.1)
    for _ in range(STEPS):
        gradients = [weight.grad for weight in ours.train(1).weights]
        own.apply_gradients(list(zip(weights, gradients, strict=True)))
    for weight, expected in zip(ours.weights, weights, strict=True):
        assert weight.tolist() == expected.tolist()
        assert ours.optimizer.state[weight].keys() == {"step", "exp_avg"}


def is_only_torchs_limit(case):
    """Say whether torch refuses options for a tensor beside a float, or beside ``foreach``."""
    options = case.optimizer_error_input.kwargs
    values = options.get("lr"), *options.get("betas", ())
    return any(isinstance(each, torch.Tensor) and each.numel() == 1 for each in values)


def error_cases(*, accepted):
    found = [
        pytest.param(name, case, id=f"{name}: {case.optimizer_error_input.desc}")
        for name, info in INFOS.items()
        for case in info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
        if is_only_torchs_limit(case) == accepted
    ]
    return pytest.mark.parametrize(("name", "case"), found)


def build_and_step(module, name, case):
    given = case.optimizer_error_input
    params = [torch.ones(2, 3, requires_grad=True)] if given.params is None else given.params
    if isinstance(params, list):  # an optimizer writes into the dicts of its groups
        params = [copy.copy(each) if isinstance(each, dict) else each for each in params]
    getattr(module, name)(params, **given.kwargs).step()


@error_cases(accepted=False)
@pytest.mark.filterwarnings("error")
def test_torchs_errors(name, case):
    for module in torch.optim, oarlock.torch:
        with pytest.raises(case.error_type) as caught:
            build_and_step(module, name, case)
        assert caught.type is case.error_type


@error_cases(accepted=True)
def test_tensors_that_torch_refuses_as_options_act_as_their_numbers(name, case):
    with pytest.raises(case.error_type):
        build_and_step(torch.optim, name, case)
    options = case.optimizer_error_input.kwargs
    numbers = {"lr": float(options["lr"])}
    if "betas" in options:
        numbers["betas"] = tuple(map(float, options["betas"]))
    ours = Run(oarlock.torch, name, options, torch.float64).train()
    assert_same(ours, Run(torch.optim, name, numbers, torch.float64).train())


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "dampening": 0.1}])
def test_nesterov_needs_plain_momentum(options):
    for module in torch.optim, oarlock.torch:
        with pytest.raises(ValueError, match=r"[Nn]esterov"):
            Run(module, "SGD", options | {"nesterov": True}, torch.float32)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        (name, flag)
        for name in NAMES
        for flag in ("capturable", "differentiable")
        if flag in inspect.signature(getattr(torch.optim, name)).parameters
    ],
)
def test_capturing_and_differentiating_are_refused(name, flag):
    for _, options in inputs_of(name):
        with pytest.raises(ValueError, match=f"{flag}=True is not supported"):
            Run(oarlock.torch, name, options | {flag: True}, torch.float32)


@each_class
def test_a_subclass_passes_its_own_arguments_on(name):
    class Halved(getattr(oarlock.torch, name)):
        """It has an argument and a docstring of its own."""

        def __init__(self, params, twice=0.02):
            super().__init__(params, lr=twice / 2)

    ours = Run(oarlock.torch, name, {}, torch.float32)
    ours.optimizer = Halved(ours.weights)
    expected = Run(oarlock.torch, name, {"lr": 0.01}, torch.float32).train()
    torch.testing.assert_close(ours.train().tensors(), expected.tensors(), rtol=0, atol=0)


LEAN = {"multi_precision": False, "moment_bits": 16}
each_precision = pytest.mark.parametrize("precision", [{}, LEAN], ids=["master", "lean"])


@each_precision
@pytest.mark.parametrize(("name", "options"), [*BUSY.items(), ("SGD", {})], ids=str)
def test_a_resume_in_bfloat16_is_exact(name, options, precision):
    straight = Run(oarlock.torch, name, options | precision, torch.bfloat16).train()
    resumed = Run(oarlock.torch, name, options | precision, torch.bfloat16).train(STEPS // 2)
    resumed.hand_over(oarlock.torch).train(STEPS // 2)
    torch.testing.assert_close(resumed.tensors(), straight.tensors(), rtol=0, atol=0)


def generated(description):
    # The cache holds only machine code, so compile anew.
    with mock.patch.object(DiskCache, "load_overload", return_value=None):
        return cpu.kernel_of.__wrapped__(description).inspect_llvm()


@pytest.mark.parametrize(
    ("name", "shape"),
    [*((name, (8, 8)) for name in ELEMENTWISE), ("Adafactor", (8,))],
    ids=str,
)
def test_every_rule_is_vectorised_and_has_no_float64(name, shape):
    weight = torch.ones(shape, requires_grad=True)
    weight.grad = torch.ones(shape)
    optimizer = getattr(oarlock.torch, name)([weight], **BUSY[name])
    optimizer.step()
    code = generated(passes.update_pass(optimizer._core._stepper._executor._bindings[0].variant))
    assert re.search(r"f(add|sub) <(vscale x )?\d+ x float>", code)
    assert not re.search(r"f(add|sub|mul|div|pext) .*double", code)


def float_literals(function):
    own = [each for each in function.__code__.co_consts if isinstance(each, float)]
    return own + [each for helper in function.helpers for each in float_literals(helper)]


@pytest.mark.parametrize("shape", [(8, 8), (8,)], ids=str)
def test_adafactors_stages_have_no_float_literal(shape):
    """A reduction adds up in float64, so its machine code cannot show a careless one."""
    weight = torch.ones(shape, requires_grad=True)
    weight.grad = torch.ones(shape)
    optimizer = oarlock.torch.Adafactor([weight])
    optimizer.step()
    rule = optimizer._core._stepper.records[0].update.rule
    assert {len(float_literals(stage.function)) for stage in rule.stages} == {0}
    assert float_literals(rule.coefficients)


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_a_sparse_step_reads_only_its_rows_where_that_changes_no_result(name):
    table = torch.ones(3, 2, requires_grad=True)
    optimizer = getattr(oarlock.torch, name)([table], lr=0.5)
    table.data[2] = torch.nan  # a step that read this row would warn
    table.grad = torch.tensor([[1.0, 1.0], [0, 0], [0, 0]]).to_sparse(1)
    optimizer.step()
    assert table[:2].tolist() == [[0.5, 0.5], [1, 1]]
    optimizer.param_groups[0]["weight_decay"] = 1.0
    with pytest.warns(RuntimeWarning, match="not finite"):
        optimizer.step()
    assert table[1].tolist() == [0.5, 0.5]
