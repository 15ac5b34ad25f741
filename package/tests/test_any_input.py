"""Whatever form an input takes, a call gives what it gives on clean input, or refuses clearly."""

import traceback
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol

F, io = ol.nn.functional, ol.io
TABLE = np.arange(12.0).reshape(4, 3)
START = ol.nn.initializer.Assign(TABLE)
SHAPES = [(), (1,), (3,), (4,), (3, 1), (3, 4), (4, 3), (2, 3, 4), (2, 4, 3)]
FORMS = [
    *(lambda x, t=t: x.astype(t) for t in ("f4", "f2", ol.bfloat16, "i8", "i4", "u1", ">f8")),
    lambda x: x.copy(order="F"),
    lambda x: np.stack([x, x + 1], -1)[..., 0],
    lambda x: np.flip(np.flip(x).copy()),
    lambda x: np.broadcast_to(x, x.shape),  # read-only
    lambda x: x.tolist(),
    lambda x: tuple(x) if x.ndim == 1 else x[()],
    ol.to_tensor,
    ol.Parameter,
]
CALLS = {
    **{f.__name__: lambda x, y, f=f: f(x) for f in (ol.exp, ol.log, ol.sqrt, ol.abs, ol.tanh)},
    **{f.__name__: lambda x, y, f=f: f(x) for f in (F.relu, F.sigmoid, F.softmax, ol.to_tensor)},
    **{f.__name__: f for f in (ol.matmul, ol.matmul_with_flatten, F.mse_loss, F.cross_entropy)},
    **{f.__name__: f for f in (ol.sum, ol.mean, ol.reshape, ol.transpose, ol.full, ol.arange)},
    "concat": lambda x, y: ol.concat([x, y]),
    "cast": lambda x, y: ol.cast(x, "int32"),
    "multiply": lambda x, y: ol.to_tensor(x) * y,
    "zeros": lambda x, y: ol.zeros(x),
    "ones": lambda x, y: ol.ones(x),
    "rand": lambda x, y: ol.rand(x),
    "randn": lambda x, y: ol.randn(x),
    "uniform": lambda x, y: ol.uniform([3], min=x, max=y),
    "randint": lambda x, y: ol.randint(x, shape=y),
    "randperm": lambda x, y: ol.randperm(x),
    "Linear": lambda x, y: ol.nn.Linear(4, 3, START)(x),
    "Embedding": lambda x, y: ol.nn.Embedding(4, 3, weight_attr=START)(x),
    "SequenceSampler": lambda x, y: list(io.SequenceSampler(x)),
    "RandomSampler": lambda x, y: list(io.RandomSampler(x, True, y)),
    "SubsetRandomSampler": lambda x, y: list(io.SubsetRandomSampler(x)),
    "WeightedRandomSampler": lambda x, y: list(io.WeightedRandomSampler(x, y, False)),
    "BatchSampler": lambda x, y: next(iter(io.BatchSampler(range(9), None, True, x))),
    "DistributedBatchSampler": lambda x, y: next(
        iter(io.DistributedBatchSampler(range(9), x, 3, y))
    ),
}


def outcome(call, *arguments):
    """Return the result in float64, or None after a refusal of our own."""
    ol.seed(0)
    try:
        return np.array(call(*arguments), float)
    except (TypeError, ValueError) as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        ours = Path(last.filename).is_relative_to(Path(ol.__file__).parent)
        if not (ours and last.line.startswith("raise")):
            raise
        return None


@pytest.mark.parametrize("name", CALLS)
def test_the_form_of_an_input_does_not_matter(name):
    rng, compared = np.random.default_rng(0), 0
    for _ in range(400):
        clean = [np.array(rng.integers(0, 3, SHAPES[i]), float) for i in rng.choice(len(SHAPES), 2)]
        if name in ("zeros", "ones", "rand", "randn", "full", "randint") and clean[0].size > 4:
            continue
        given = [FORMS[rng.integers(len(FORMS))](x.copy()) for x in clean]
        expected, actual = outcome(CALLS[name], *clean), outcome(CALLS[name], *given)
        if actual is not None:
            assert expected is not None, given
            # The coarsest form is bfloat16, with 8 bits.
            np.testing.assert_allclose(actual, expected, rtol=2**-7, strict=True)
            compared += 1
    assert compared
