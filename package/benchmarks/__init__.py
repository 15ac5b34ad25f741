"""Time Oarlock against its peers: ``python -m benchmarks [group ...] [--only TEXT] [--record]``.

For each workload, each library has a fresh process of its own. They take turns, the others
being suspended so that their spinning threads take no core. A time is the median over all turns,
after warm-up; a ratio is a peer's time over ours, so above 1 Oarlock is faster.

Adding a workload
-----------------
A group is a file ``workloads/<group>.py`` with a list ``WORKLOADS``. Groups whose name starts with
``gpu`` run only when named. Every process imports the file, so import libraries inside functions::

    def ours(n):
        import oarlock as ol
        return lambda: ol.randperm(n)

    def torch_randperm(n):
        import torch
        return lambda: torch.randperm(n)

    WORKLOADS = [
        Workload("randperm, 1M", {"oarlock": ours, "torch": torch_randperm}, (10**6,), target=3),
    ]

results.json
------------
``--record`` replaces the rows that ran and drops those that no group defines any longer::

    {
      "rows": [                               # best ratio first
        {
          "group": "samplers",
          "name": "randperm, 1M",
          "seconds": {"oarlock": 0.002, "torch": 0.01, "limit": 0.001},   # for one call
          "fastest": "torch",                 # of the peers; "limit" only if there is no other
          "ratio": 5.0,                       # its time over ours
          "targets": {"fastest": 3.0},        # the least ratio wanted to each label; may be empty
          "met": true,                        # null without targets
          "machine": "1f0c9a2e"
        }
      ],
      "machines": {
        "1f0c9a2e": {"cpu": "...", "cores": 2, "system": "Linux x86_64", "date": "2027-01-02",
                     "versions": {"python": "3.12.3", "numba": "0.68.0", "torch": "2.13.0"}}
      }
    }
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

OURS, LIMIT, FASTEST = "oarlock", "limit", "fastest"


@dataclass(frozen=True)
class Workload:
    """One row of the table.

    Parameters
    ----------
    name : str
        Unique within its group.
    setups : dict
        For each label, a function that takes ``args``, builds the data and returns the call to
        time, which must wait for its own result. A label's first word picks the process:
        ``"torch fused"`` and ``"torch foreach"`` share one. ``"oarlock"`` is required. ``"limit"``
        is a bare loop over the same bytes, and does not count as the fastest peer. If the
        call has an attribute ``before``, that is run ahead of each call, untimed.
    args : tuple
        Passed to every setup.
    target : float or dict, optional
        The least ratio wanted to the fastest peer, or to each of several labels, as in
        ``{"fastest": 2, "limit": 0.9}``.
    """

    name: str
    setups: Mapping[str, Callable[..., Callable[[], object]]]
    args: tuple[Any, ...] = ()
    target: float | Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        if OURS not in self.setups or all(library(label) == OURS for label in self.setups):
            raise ValueError(f"{self.name}: setups must hold {OURS!r} and at least one peer")
        if unknown := self.targets.keys() - {FASTEST, *self.setups}:
            raise ValueError(f"{self.name}: target names {sorted(unknown)}, which have no setup")

    @property
    def targets(self) -> dict[str, float]:
        """The least ratio wanted to each label."""
        if isinstance(self.target, Mapping):
            return dict(self.target)
        return {} if self.target is None else {FASTEST: self.target}


def library(label: str) -> str:
    """Return the name of the process that runs a label."""
    return label.split()[0]
