"""The one pass that applies any scalar rule to any number of parameters, on any device.

An optimizer describes each parameter in an `Entry`. A `Plan` turns the entries into a table with
a row for each, and runs compiled kernels over the table at every step.
"""

from oarlock._engine.description import MAX_SLOTS as MAX_SLOTS
from oarlock._engine.description import Entry as Entry
from oarlock._engine.description import Limits as Limits
from oarlock._engine.description import Rule as Rule
from oarlock._engine.description import Slot as Slot
from oarlock._engine.plan import Cleaner as Cleaner
from oarlock._engine.plan import Outdated as Outdated
from oarlock._engine.plan import Plan as Plan
from oarlock._engine.plan import check_entries as check_entries
from oarlock._engine.state import State as State
from oarlock._runtime import devices, lazy


def make_plan(entries: list[Entry]) -> Plan:
    """Return a plan for parameters that are all in one place. The first call imports Numba."""
    if devices.place_of(entries[0].array) == "cpu":
        kind = lazy.module("_engine.cpu").CpuPlan
    elif entries[0].offload:
        kind = lazy.module("_engine.offload").OffloadPlan
    else:
        kind = lazy.module("_engine.cuda").CudaPlan
    plan: Plan = kind(entries)
    return plan
