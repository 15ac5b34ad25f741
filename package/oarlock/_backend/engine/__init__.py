"""The one pass that applies any scalar rule to any number of parameters, on any device.

An optimizer describes each parameter in an `Entry`. A `Plan` turns the entries into a table with
a row for each, and runs compiled kernels over the table at every step.
"""

from oarlock._backend import devices, lazy
from oarlock._backend.engine.description import MAX_SLOTS as MAX_SLOTS
from oarlock._backend.engine.description import Entry as Entry
from oarlock._backend.engine.description import Limits as Limits
from oarlock._backend.engine.description import Rule as Rule
from oarlock._backend.engine.description import Slot as Slot
from oarlock._backend.engine.plan import Cleaner as Cleaner
from oarlock._backend.engine.plan import Outdated as Outdated
from oarlock._backend.engine.plan import Plan as Plan
from oarlock._backend.engine.plan import check_entries as check_entries
from oarlock._backend.engine.state import State as State


def make_plan(entries: list[Entry]) -> Plan:
    """Return a plan for parameters that are all in one place. The first call imports Numba."""
    if devices.place_of(entries[0].array) == "cpu":
        kind = lazy.backend("engine.cpu").CpuPlan
    elif entries[0].offload:
        kind = lazy.backend("engine.offload").OffloadPlan
    else:
        kind = lazy.backend("engine.cuda").CudaPlan
    plan: Plan = kind(entries)
    return plan
