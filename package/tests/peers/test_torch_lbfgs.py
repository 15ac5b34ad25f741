"""`oarlock.torch.LBFGS`, beside the same run on torch's."""

import copy
import inspect
import io
import math
import pickle
import warnings

import pytest
import torch
from torch.testing._internal.common_optimizers import optim_db

import oarlock.torch
from oarlock.torch import LBFGS

INFO = next(info for info in optim_db if info.optim_cls is torch.optim.LBFGS)
INPUTS = INFO.optim_inputs_func(device="cpu")
ERRORS = INFO.optim_error_inputs_func(device="cpu", dtype=torch.float32)

each_search = pytest.mark.parametrize("search", [None, "strong_wolfe"])


def assert_close(ours, theirs, dtype=torch.float64):
    """Compare to half the digits: a pair is a difference of gradients, which loses some."""
    tolerance = math.sqrt(torch.finfo(dtype).eps)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def random(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def rosenbrock():
    x = torch.tensor([-1.2, 1.0], dtype=torch.float64, requires_grad=True)
    return [x], lambda: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def network():
    shapes = (4, 8), (8,), (8, 1), ()
    params = [(random(*shape, seed=at) / 2).requires_grad_() for at, shape in enumerate(shapes)]
    x = random(32, 4, seed=9)

    def loss():
        output = torch.tanh(x @ params[0] + params[1]) @ params[2] + params[3]
        penalty = sum(each.square().sum() for each in params)
        return (output - x[:, :1].sin()).square().mean() + 0.05 * penalty

    return params, loss


def bowl(dtype=torch.float64):
    params = [random(4, 5, dtype=dtype), random(7, seed=1, dtype=dtype)]
    params = [each.requires_grad_() for each in params]

    def loss():
        squares = torch.cat([each.flatten() for each in params]).abs().square()
        return (squares * torch.linspace(0.1, 3, 27) + 0.1 * squares.square()).sum()

    return params, loss


class Run:
    """A problem with its optimizer, and the loss at each call of its closure."""

    def __init__(self, make, problem, **options):
        self.params, self.loss = problem()
        self.optimizer = make(self.params, **options)
        self.losses = []

    @property
    def entry(self):
        return self.optimizer.state[self.params[0]]

    @property
    def group(self):
        return self.optimizer.param_groups[0]

    def closure(self):
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        self.losses.append(loss.item())
        return loss

    def step(self, count=1):
        return [self.optimizer.step(self.closure).item() for _ in range(count)]

    def outcome(self):
        state = {key: value for key, value in self.entry.items() if key != "al"}
        for key in state.keys() & {"t", "H_diag"}:  # torch's are numbers or tensors
            state[key] = float(state[key])
        if "ro" in state:  # as products, which are small where the pairs have few digits
            state["ro"] = [1 / each for each in state["ro"]]
        return {"params": self.params, "losses": self.losses, "state": state}


def both(problem, **options):
    return [Run(make, problem, **options) for make in (LBFGS, torch.optim.LBFGS)]


def assert_same_steps(runs, count, dtype=torch.float64):
    ours, theirs = runs
    for _ in range(count):
        assert_close(ours.step(), theirs.step(), dtype)
        assert_close(ours.outcome(), theirs.outcome(), dtype)


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file)


def test_the_arguments_and_the_group_are_torchs():
    ours, theirs = (
        [
            (each.name, each.kind, each.default)
            for each in inspect.signature(cls).parameters.values()
        ]
        for cls in (LBFGS, torch.optim.LBFGS)
    )
    assert ours == theirs
    ours, theirs = (run.optimizer for run in both(bowl, max_iter=7))
    assert isinstance(ours, torch.optim.Optimizer)
    assert ours.defaults == theirs.defaults
    assert ours.state_dict() == theirs.state_dict()


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str
)
@pytest.mark.parametrize("case", INPUTS, ids=lambda case: case.desc)
def test_torchs_inputs_match_with_checkpoints_passed_both_ways(case, dtype):
    runs = both(lambda: bowl(dtype), max_iter=4, **case.kwargs)
    assert_same_steps(runs, 2, dtype)
    saved = [through_a_file(run.optimizer.state_dict()) for run in runs]
    for run, state_dict in zip(runs, reversed(saved), strict=True):
        run.optimizer = type(run.optimizer)(run.params, lr=123)
        run.optimizer.load_state_dict(state_dict)
    assert_same_steps(runs, 2, dtype)


@pytest.mark.parametrize("case", INPUTS, ids=lambda case: case.desc)
def test_torchs_inputs_match_at_the_default_limits(case):
    assert_same_steps(both(bowl, **case.kwargs), 2)


@pytest.mark.parametrize("make", [LBFGS, torch.optim.LBFGS], ids=["ours", "torch"])
@pytest.mark.parametrize("case", ERRORS, ids=lambda case: case.optimizer_error_input.desc)
def test_torchs_error_cases_raise_the_same_type(case, make):
    given = copy.deepcopy(case.optimizer_error_input)
    params = bowl()[0] if given.params is None else given.params
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(case.error_type):
            make(params, **given.kwargs)


@each_search
@pytest.mark.parametrize("history_size", [1, 3, 100])
@pytest.mark.parametrize("problem", [rosenbrock, network])
def test_a_run_matches_whether_or_not_its_history_wraps(problem, history_size, search):
    options = {"history_size": history_size, "line_search_fn": search, "max_iter": 7}
    runs = both(problem, lr=1 if search else 0.2, **options)
    assert_same_steps(runs, 4)
    assert len(runs[0].entry["ro"]) >= min(history_size, 4)


@pytest.mark.parametrize("lr", [1e-4, 0.05, 1, 30])
@pytest.mark.parametrize("max_eval", [1, 2, 3, 5, 30])
def test_a_line_search_tries_torchs_points_on_a_rough_loss(max_eval, lr):
    for seed in range(15):

        def rough(seed=seed):
            x = (3 * random(3, seed=seed)).requires_grad_()
            return [x], lambda: (0.1 * x.square() + (3 * x).sin()).sum()

        options = {"max_iter": 3, "max_eval": max_eval, "line_search_fn": "strong_wolfe"}
        assert_same_steps(both(rough, lr=lr, **options), 1)


@pytest.mark.parametrize("lr", [0.1, 1, 8])
def test_a_line_search_breaks_ties_as_torch_does(lr):
    for seed in range(30):

        def stairs(seed=seed):
            x = (2 * random(2, seed=seed)).requires_grad_()

            def loss():
                smooth = (x.abs() + 0.1 * x.square()).sum()
                return smooth.detach().round() + (smooth - smooth.detach())

            return [x], loss

        options = {"max_iter": 1, "max_eval": 8, "line_search_fn": "strong_wolfe"}
        assert_same_steps(both(stairs, lr=lr, **options), 1)


@each_search
@pytest.mark.parametrize(
    "options",
    [
        {"tolerance_grad": 0.05},
        {"tolerance_grad": 1e3},
        {"tolerance_change": 0.01},
        {"tolerance_change": -1, "tolerance_grad": -1, "max_iter": 5},
        {"max_iter": 1},
        {"max_eval": 3},
    ],
    ids=str,
)
def test_a_step_ends_where_torchs_does(options, search):
    assert_same_steps(both(bowl, line_search_fn=search, **options), 3)


def drop_the_oldest_pair(run):
    for key in "old_dirs", "old_stps", "ro":
        del run.entry[key][0]


def drop_all_pairs(run):
    run.entry.update(old_dirs=[], old_stps=[], ro=[])


EDITS = {
    "clear": lambda run: run.optimizer.state.clear(),
    "clear the entry": lambda run: run.entry.clear(),
    "n_iter": lambda run: run.entry.update(n_iter=0),
    "t": lambda run: run.entry.update(t=0.3),
    "d": lambda run: run.entry["d"].mul_(0.5),
    "H_diag": lambda run: run.entry.update(t=0.0, H_diag=0.1),
    "ro": lambda run: run.entry["ro"][1].mul_(0.5),
    "old_dirs": lambda run: run.entry["old_dirs"][1].mul_(1.5),
    "prev_flat_grad": lambda run: run.entry["prev_flat_grad"].mul_(1.5),
    "oldest pair": drop_the_oldest_pair,
    "all pairs": drop_all_pairs,
    "weights": lambda run: run.params[1].detach().mul_(0.5),
    "options": lambda run: run.group.update(lr=0.5, max_iter=2, max_eval=9),
    "search": lambda run: run.group.update(line_search_fn="strong_wolfe"),
    "unknown keys": lambda run: run.group.update(weight_decay=0.5, maximize=True),
    "scheduler": lambda run: torch.optim.lr_scheduler.ConstantLR(run.optimizer, 0.5),
}


@each_search
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reaches_the_next_step(edit, search):
    runs = both(bowl, max_iter=5, max_eval=9, history_size=3, line_search_fn=search)
    assert_same_steps(runs, 1)
    for run in runs:
        EDITS[edit](run)
    assert_same_steps(runs, 2)


@pytest.mark.parametrize("size", [2, 6])
def test_the_history_size_may_change_after_it_has_wrapped(size):
    runs = ours, theirs = both(network, lr=0.2, max_iter=6, history_size=3)
    assert_same_steps(runs, 1)
    for run in runs:
        run.group["history_size"] = size
    del theirs.entry["al"]  # torch follows only with this help
    for key in "old_dirs", "old_stps", "ro":
        del theirs.entry[key][:-size]
    assert_same_steps(runs, 2)
    assert len(ours.entry["ro"]) == size


def sparse():
    table = random(6, 3).requires_grad_()
    rows = torch.tensor([0, 4, 4, 2])
    return [table], lambda: torch.nn.functional.embedding(rows, table, sparse=True).cosh().sum()


def partly_unused():
    params, loss = bowl()
    return [random(3).requires_grad_(), *params, random(2)], loss


def wholly_unused():
    return [random(3).requires_grad_()], bowl()[1]


def clamped_in_place():
    params, loss = bowl()

    def clamped():
        params[1].detach().clamp_(-0.5, 0.5)
        return loss()

    return params, clamped


def given_new_data():
    params, loss = bowl()

    def clamped():
        params[1].data = params[1].data.clamp(-0.5, 0.5)
        return loss()

    return params, clamped


@each_search
@pytest.mark.parametrize(
    "problem", [sparse, partly_unused, wholly_unused, clamped_in_place, given_new_data]
)
def test_unusual_parameters_and_closures_match(problem, search):
    assert_same_steps(both(problem, max_iter=3, max_eval=6, line_search_fn=search), 2)


def test_a_transposed_parameter_moves_as_a_contiguous_one_does_in_torch():
    runs = ours, _ = both(bowl, max_iter=4)
    ours.params[0].data = ours.params[0].data.T.contiguous().T
    assert_same_steps(runs, 2)


def test_gradients_are_the_closures_to_clear():
    runs = both(bowl, lr=0.1, max_iter=3)
    for run in runs:
        run.optimizer.zero_grad = lambda: None
    assert_same_steps(runs, 2)


def test_a_closure_sees_the_counts():
    seen = []
    for run in both(bowl, max_iter=4):
        counts = []

        def closure(run=run, counts=counts):
            counts.append((run.entry["n_iter"], run.entry["func_evals"]))
            return run.closure()

        run.optimizer.step(closure)
        seen.append(counts)
    assert seen[0] == seen[1] == [(0, 0), (1, 1), (2, 2), (3, 3)]


def test_a_checkpoint_from_inside_a_closure_has_pairs_that_belong_together():
    run = Run(LBFGS, bowl, max_iter=6, history_size=2)
    run.step()
    saved = []

    def closure():
        saved.append(through_a_file(run.optimizer.state_dict())["state"][0])
        return run.closure()

    run.optimizer.step(closure)
    assert len(saved) == 6
    for entry in saved:
        pairs = zip(entry["old_stps"], entry["old_dirs"], strict=True)
        assert_close([1 / (move @ change) for move, change in pairs], entry["ro"])


def test_a_loaded_history_is_not_overwritten_by_its_owner():
    owner, theirs = both(bowl, max_iter=4, history_size=2)
    assert_same_steps([owner, theirs], 1)
    ours = Run(LBFGS, bowl)
    ours.optimizer.load_state_dict(owner.optimizer.state_dict())
    ours.losses = list(owner.losses)
    for own, other in zip(ours.params, owner.params, strict=True):
        own.detach().copy_(other.detach())
    owner.step()
    assert_same_steps([ours, theirs], 1)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_goes_on(clone):
    runs = ours, _ = both(bowl, max_iter=4)
    assert_same_steps(runs, 1)
    ours.optimizer = clone(ours.optimizer)
    ours.params[:] = ours.group["params"]
    assert_same_steps(runs, 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_weights_are_iterated_in_float32_across_a_checkpoint(dtype):
    def slope(dtype):
        x = torch.ones(2, dtype=dtype, requires_grad=True)
        return [x], lambda: x.float().sum() / 2

    options = {"lr": 1e-4, "max_iter": 1}
    ours = Run(LBFGS, lambda: slope(dtype), **options)
    theirs = Run(torch.optim.LBFGS, lambda: slope(torch.float32), **options)
    ours.step(70)
    ours.optimizer.load_state_dict(through_a_file(ours.optimizer.state_dict()))
    ours.step(70)
    theirs.step(140)
    assert ours.entry["d"].dtype == torch.float32
    torch.testing.assert_close(ours.entry["master"], theirs.params[0].detach())
    assert ours.params[0].tolist() == theirs.params[0].to(dtype).tolist() != [1, 1]


@each_search
@pytest.mark.parametrize("good_calls", [0, 1, 3])
def test_a_loss_that_is_not_finite_leaves_the_last_good_point(good_calls, search):
    run = Run(LBFGS, bowl, line_search_fn=search)
    loss = run.loss
    start = loss().item()
    run.loss = lambda: loss() * (1 if len(run.losses) < good_calls else math.nan)
    with pytest.warns(RuntimeWarning, match="last good point") as caught:
        run.step()
    assert caught[0].filename == __file__
    assert loss().item() == min([start, *run.losses[:good_calls]])
    assert run.optimizer.skipped_steps == 1
    run.loss = loss
    run.step(3)
    assert loss().item() < 1e-6


@each_search
def test_a_closure_that_raises_in_the_first_move_leaves_a_fresh_start(search):
    runs = ours, _ = both(bowl, max_iter=4, line_search_fn=search)
    calls = iter([ours.closure])
    with pytest.raises(StopIteration):
        ours.optimizer.step(lambda: next(calls)())
    ours.losses.clear()
    ours.entry["func_evals"] = 0
    assert_same_steps(runs, 1)


@each_search
def test_a_rate_of_0_moves_nothing(search):
    run = Run(LBFGS, bowl, lr=0, line_search_fn=search)
    run.step(2)
    torch.testing.assert_close(run.params, bowl()[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [{"lr": -1}, {"max_iter": 0}, {"max_eval": 0}, {"history_size": 0}, {"line_search_fn": "x"}],
    ids=str,
)
def test_a_bad_option_is_refused_at_the_start_and_as_an_edit(options):
    (name,) = options
    with pytest.raises(ValueError, match=name):
        Run(LBFGS, bowl, **options)
    run = Run(LBFGS, bowl)
    run.group.update(options)
    with pytest.raises(ValueError, match=name):
        run.step()
    assert not run.losses


def test_a_second_group_is_refused():
    first, second = bowl()[0]
    with pytest.raises(ValueError, match="one group"):
        LBFGS([{"params": [first]}, {"params": [second]}])
    optimizer = LBFGS([first])
    with pytest.raises(ValueError, match="one group"):
        optimizer.add_param_group({"params": [second]})
    assert len(optimizer.param_groups) == 1


def test_new_parameters_need_a_cleared_state():
    run = Run(LBFGS, bowl, max_iter=3)
    run.step()
    run.group["params"].append(random(2).requires_grad_())
    with pytest.raises(ValueError, match=r"state\.clear"):
        run.step()
    run.optimizer.state.clear()
    run.step()
    assert len(run.entry["d"]) == 29


def test_the_checkpoint_of_another_optimizer_is_refused_whole():
    runs = ours, _ = both(bowl, max_iter=3)
    assert_same_steps(runs, 1)
    adam = Run(oarlock.torch.Adam, bowl)
    adam.step()
    with pytest.raises(ValueError, match="not that of LBFGS"):
        ours.optimizer.load_state_dict(adam.optimizer.state_dict())
    assert_same_steps(runs, 1)


def test_stepping_in_backward_is_refused():
    with pytest.raises(ValueError, match="needs a closure"):
        oarlock.torch.step_in_backward(Run(LBFGS, bowl).optimizer)
