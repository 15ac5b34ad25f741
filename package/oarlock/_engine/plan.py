"""What the plans of all devices share: the table, and the checks on what it will point to."""

import abc
import math
import zlib
from collections.abc import Callable
from typing import Any, SupportsInt, TypeAlias

import numpy as np

from oarlock._dtypes import COMPUTE, FLOAT_NAMES, Array, DType
from oarlock._engine.description import Entry, Variant
from oarlock._engine.table import ROW
from oarlock._runtime import devices, layout

#: Turns the gradient given for a row into a float array of the parameter's shape and place, or
#: into an object with such ``values`` for int64 ``rows`` that are in range; or raises.
Cleaner: TypeAlias = Callable[[int, Any], Any]


class Outdated(Exception):
    """A parameter's array is not the one that the plan was made for. Nothing was written."""


def check_writable(entry: Entry) -> None:
    """Refuse an array that cannot be updated in place."""
    array = entry.array
    if array.dtype not in COMPUTE:
        raise TypeError(f"parameter {entry.name} must be {FLOAT_NAMES}, not {array.dtype}")
    if layout.overlaps_itself(array):
        raise ValueError(f"the elements of parameter {entry.name} share memory; pass a copy")
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"parameter {entry.name} is read-only; pass a copy")


def check_entries(entries: list[Entry]) -> None:
    """Refuse parameters that one pass cannot update together."""
    places = {devices.place_of(entry.array): entry.name for entry in entries}
    if len(places) > 1:
        found = " and ".join(f"{name} is on {place}" for place, name in places.items())
        raise ValueError(f"parameters must be on one device, but {found}; move them")
    for entry in entries:
        check_writable(entry)
    clash = layout.shared([entry.array for entry in entries])
    if clash is not None:
        raise ValueError(
            f"parameter {entries[clash].name} overlaps another in memory; give each its own "
            "memory, or pass the same object for both to tie them"
        )


class Plan(abc.ABC):
    """A table with a row for each parameter. It keeps alive all that the table points to."""

    #: The address of a board to use in place of the pool's, for parameters in host memory.
    team = 0

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        arrays = [entry.array for entry in entries]
        check_entries(entries)
        self.extents = layout.extents(arrays)
        self.guarded = any(entry.limits.norm < math.inf for entry in entries)
        self.penalized = any(e.l1 or e.l2 or e.limits.high < math.inf for e in entries)
        self.table = table = np.zeros(len(entries), ROW)
        table["param"] = [devices.address(array) for array in arrays]
        table["param_bytes"] = [array.itemsize for array in arrays]
        table["length"] = [array.size for array in arrays]
        table["step"] = [entry.state.step for entry in entries]
        table["seed"] = [zlib.crc32(entry.name.encode(errors="replace")) for entry in entries]
        for field in ("rate_factor", "gain", "l1", "l2"):
            table[field] = [getattr(entry, field) for entry in entries]
        for position, field in enumerate(("low", "high", "clip_norm", "joint")):
            table[field] = [entry.limits[position] for entry in entries]
        for settings, entry in zip(table["settings"], entries, strict=True):
            settings[: len(entry.settings)] = entry.settings
        #: The rows found to have had a result that was not finite, until the caller clears it.
        self.spoiled: set[int] = set()
        self.report_to(np.zeros(len(entries), np.int64))

    def report_to(self, reports: Array) -> None:
        """Give each row a word of this host array to set when a result is not finite."""
        self._reports = reports
        self.table["report"] = devices.address(reports) + 8 * np.arange(len(reports))

    def read_reports(self) -> None:
        """Add to `spoiled` the rows that have set their word."""
        (rows,) = self._reports.nonzero()
        if len(rows):
            self._reports[rows] = 0
            self.spoiled.update(rows.tolist())

    def uncount_held(self) -> None:
        """After passes on the host, take back the count of each tensor that was left alone."""
        self.table["step"] -= self.table["held"]
        self.table["held"] = 0
        self.read_reports()

    @abc.abstractmethod
    def step(
        self,
        arrays: list[Any],
        gradients: list[Any],
        clean: Cleaner,
        rate: float,
        unscale: float | None,
    ) -> SupportsInt:
        """Update each array whose gradient is not None, having checked them all.

        With ``unscale``, gradients are multiplied by it and must be finite. The result is 1 if
        the step was skipped for a gradient that was not, else 0; reading it may wait for a GPU.
        Without ``unscale``, a GPU's result is always 0.
        """

    def settle(self) -> None:
        """Bring each entry's `State` up to date, for the host to read."""
        for entry, step in zip(self.entries, self.table["step"].tolist(), strict=True):
            entry.state.step = step

    def retune(self, rows: list[int], factors: list[float], settings: dict[int, float]) -> None:
        """Give rows new rate factors and settings."""
        indices = np.array(rows)
        self.table["rate_factor"][indices] = factors
        for position, value in settings.items():
            self.table["settings"][indices, position] = value

    def take_skips(self) -> tuple[int, int]:
        """Return the skips that `settle` has found since the last call, without and with a scaler.

        A step whose result was a plain 1 is not among them.
        """
        return 0, 0

    def attach_state(self, index: int, place: str) -> None:
        """Make a row's state if it has none yet, and point the row at it."""
        entry, row = self.entries[index], self.table[index]
        entry.state.fit(entry, place)
        arrays = entry.state.arrays
        if entry.has_master:
            row["master"] = devices.address(arrays["master"])
        for position, slot in enumerate(entry.slots):
            if slot.active:
                row[f"slot{position}"] = devices.address(arrays[slot.name])
            if slot.active and slot.history:
                row["ring"], row["laps"] = row["slot0"], slot.history
                row["lap_bytes"] = arrays[slot.name].nbytes // slot.history

    def variant(self, index: int, grad: DType) -> Variant:
        """Return what a row's kernels depend on, for a gradient of the given type."""
        entry = self.entries[index]
        slots = tuple(entry.slot_type(slot) if slot.active else None for slot in entry.slots)
        master, shared = entry.has_master, entry.has_master and entry.shared
        return Variant(entry.rule, grad, entry.array.dtype, master, slots, self.penalized, shared)

    def touches_parameters(self, array: Any) -> bool:
        """Say whether ``array`` may lie in memory that the step writes."""
        return bool(layout.touching(self.extents, *layout.extent(array)))
