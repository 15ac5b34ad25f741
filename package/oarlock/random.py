"""Random seeds and random number generators."""

import reprlib
import secrets
import sys
import threading
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from oarlock import _checks
from oarlock._dtypes import Array
from oarlock._kernels.random import first_word, streams
from oarlock._runtime import devices, lazy

__all__ = ["Generator", "seed"]

# Derived seeds fit a signed 64-bit integer, which every file format can hold.
_SEED_BITS = 63


def _derive(purpose: bytes, seed: int, number: int) -> int:
    return first_word(purpose + streams.name(seed, number)) >> (64 - _SEED_BITS)


class Generator:
    """A random number generator with its own seed, independent of the global one.

    Each call of :func:`~oarlock.randperm` takes one draw from the stream. A sampler takes one when
    it is built, and derives all its epochs from that.

    Parameters
    ----------
    seed : int, optional
        The random seed. By default it comes from the operating system's entropy.

    Examples
    --------
    >>> import oarlock as ol
    >>> generator = ol.Generator(7)
    >>> list(ol.io.RandomSampler(range(6), generator=generator))
    [4, 0, 1, 2, 5, 3]
    >>> list(ol.io.RandomSampler(range(6), generator=generator))  # the stream has moved on
    [3, 4, 1, 5, 0, 2]
    >>> list(ol.io.RandomSampler(range(6), generator=ol.Generator(7)))
    [4, 0, 1, 2, 5, 3]
    """

    def __init__(self, seed: int | None = None) -> None:
        self._seed = secrets.randbits(_SEED_BITS) if seed is None else _checks.integer("seed", seed)
        self._position = 0

    def __repr__(self) -> str:
        return f"<Generator seed={self._seed} position={self._position}>"

    def state_dict(self) -> dict[str, int]:
        """Return the random state: the seed and the number of draws taken so far.

        Returns
        -------
        dict
            A snapshot of plain numbers, which :func:`~oarlock.save` can write.

        Examples
        --------
        >>> import oarlock as ol
        >>> generator = ol.Generator(7)
        >>> sampler = ol.io.RandomSampler(range(6), generator=generator)
        >>> generator.state_dict()
        {'seed': 7, 'position': 1}
        """
        return {"seed": self._seed, "position": self._position}

    def set_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Restore the random state, so that the stream continues from where it was saved.

        Parameters
        ----------
        state_dict : dict
            What ``state_dict()`` returned.

        Raises
        ------
        ValueError
            If the state is not a generator's.

        Examples
        --------
        >>> import oarlock as ol
        >>> generator = ol.Generator()
        >>> generator.set_state_dict({"seed": 7, "position": 1})
        >>> list(ol.io.RandomSampler(range(6), generator=generator))
        [3, 4, 1, 5, 0, 2]
        """
        _checks.state(state_dict, ("seed", "position"), "Generator.state_dict()")
        start = _checks.integer("state_dict['seed']", state_dict["seed"])
        position = _checks.integer("state_dict['position']", state_dict["position"], at_least=0)
        self._seed, self._position = start, position

    def _draw(self) -> int:
        """Return the next seed. The first is the generator's own: ``Generator(7)`` acts as 7."""
        with _lock:
            position = self._position
            self._position += 1
        return _derive(b"draw ", self._seed, position) if position else self._seed


GeneratorLike: TypeAlias = Generator | np.random.Generator | int


class _Seeding:
    """One call of `seed`, and how many samplers have been given a stream under it."""

    def __init__(self, value: int) -> None:
        self.value = value
        self.samplers = 0


_lock = threading.Lock()
_default = Generator()
_seeding: _Seeding | None = None


def seed(seed: int) -> Generator:
    """Set the global random seed, to make random functions and samplers reproducible.

    It also restarts, at epoch 0, the samplers that were built without a ``generator``.
    :class:`~oarlock.io.DistributedBatchSampler` ignores it. The seeds of NumPy and of Python's
    ``random`` module are left alone.

    Parameters
    ----------
    seed : int
        Any integer. Neighbouring seeds give unrelated streams.

    Returns
    -------
    Generator
        The global generator, whose state can be saved and restored.

    Raises
    ------
    TypeError
        If ``seed`` is not an integer.

    Examples
    --------
    >>> import oarlock as ol
    >>> sampler = ol.io.RandomSampler(range(6))
    >>> _ = ol.seed(0)
    >>> list(sampler), list(sampler)
    ([1, 2, 5, 4, 0, 3], [1, 2, 4, 0, 5, 3])
    >>> _ = ol.seed(0)
    >>> list(sampler)
    [1, 2, 5, 4, 0, 3]
    """
    global _seeding
    value = _checks.integer("seed", seed)
    _default.set_state_dict({"seed": value, "position": 0})
    _seeding = _Seeding(value)
    return _default


def draw_seed(generator: GeneratorLike | None) -> int:
    """Return the seed that a ``generator=`` argument stands for, advancing it if it has state."""
    if generator is None:
        return _default._draw()
    if isinstance(generator, Generator):
        return generator._draw()
    if isinstance(generator, np.random.Generator):
        return int(generator.integers(1 << _SEED_BITS))
    try:
        return _checks.integer("generator", generator)
    except TypeError:
        wanted = "generator must be an oarlock.Generator, a numpy.random.Generator or an int seed"
        if hasattr(generator, "__next__"):
            raise TypeError(
                f"{wanted}, not an iterator of indices; to batch indices of your own, "
                "pass them as BatchSampler(sampler=...)"
            ) from None
        kind = type(generator)
        raise TypeError(
            f"{wanted}, not {reprlib.repr(generator)} ({kind.__module__}.{kind.__name__})"
        ) from None


def draw_key(generator: GeneratorLike | None = None) -> int:
    """Return the key of one random tensor, by default under the global seed."""
    return _derive(b"tensor ", draw_seed(generator), 0)


def permutation(n: int, generator: GeneratorLike | None = None, place: str = "cpu") -> Array:
    """Return ``range(n)`` shuffled, as an int64 array; the order is the same on every place."""
    n = _checks.integer("n", n, at_least=0)
    place = devices.resolve(place)
    stream = streams.name(draw_seed(generator), 0)
    if place == "cpu":
        return streams.order(stream, n)(0, n)
    if n <= streams.SMALL:
        order: Array = devices.move(streams.order(stream, n)(0, n), place)
    else:
        order = lazy.module("_kernels.random.shuffle_gpu").permutation(stream, n, place)
    return order


def _framework_draw() -> int | None:
    """Return a draw from PyTorch's or Paddle's generator, if the program has seeded one.

    Neither says whether it has, but a seed that they choose themselves is far longer than 32 bits.
    """
    if (torch := sys.modules.get("torch")) and torch.initial_seed() < 2**32:
        return int(torch.randint((1 << _SEED_BITS) - 1, (), device="cpu"))
    if paddle := sys.modules.get("paddle"):
        generator = paddle.framework.core.default_cpu_generator()
        if generator.initial_seed() < 2**32:
            return int(generator.random()) >> (64 - _SEED_BITS)
    return None


class SamplerStream:
    """A sampler's own stream under the global seed.

    Streams are numbered as samplers are built, so using one sampler never moves another. A sampler
    that has run keeps its number, so seeding again repeats it. One that has not takes a new number
    after `seed`, so that its order does not depend on what the process did before that call.
    """

    #: Whether the seed is the system's entropy, and so differs in each process.
    is_unseeded = False
    _is_new = True

    def __init__(self) -> None:
        self._seeding = _seeding
        self._number = 0
        self._has_run = False

    def first_seed(self) -> int:
        """Return the seed to start from under the latest call of `seed`."""
        seeding = self._seeding = _seeding
        drawn = _framework_draw() if seeding is None else None
        self.is_unseeded = seeding is None and drawn is None
        if seeding is None:
            return secrets.randbits(_SEED_BITS) if drawn is None else drawn
        if not self._has_run:
            with _lock:
                self._number = seeding.samplers
                seeding.samplers += 1
        return _derive(b"sampler ", seeding.value, self._number)

    def restart(self) -> int | None:
        """Note a use of the stream; return a new seed if `seed` was called since the last one."""
        new = None if self._seeding is _seeding else self.first_seed()
        if self.is_unseeded and self._is_new:  # a framework may have been seeded since it was built
            new = _framework_draw()
            self.is_unseeded = new is None
        self._has_run = _seeding is not None
        self._is_new = False
        return new

    def __setstate__(self, state: dict[str, object]) -> None:
        # Calls of `seed` that came before a copy was loaded must not restart it.
        vars(self).update(state, _seeding=_seeding)
