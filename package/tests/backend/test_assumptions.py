"""A library whose internals have changed is refused by name and version."""

import ctypes
import dis
import re
import sys
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from numba.core import caching, ccallback, dispatcher, extending

from oarlock._runtime import compiler, devices, dlpack, freezing, signals
from oarlock._runtime.assumptions import require, require_names
from tests.processes import python

VERSIONS = {"Numba": numba.__version__, "NumPy": np.__version__, "Python": sys.version.split()[0]}


def refused(what, library):
    version = re.escape(VERSIONS[library])
    return pytest.raises(RuntimeError, match=f"{what}.* {library} {version}.*Install a version")


@pytest.mark.parametrize("library", VERSIONS)
def test_the_error_names_the_assumption_the_version_and_the_cure(library):
    require(True, "all is well", library)
    with refused("all is well", library):
        require(False, "all is well", library)


@pytest.mark.parametrize("name", ["numba.core.gone:Class", "numba.core.compiler:Flags.gone"])
def test_a_missing_module_or_member_is_named(name):
    with refused(name, "Numba"):
        require_names("Numba", "numba.core.compiler:Flags", name)


@pytest.mark.parametrize(
    "name", ["compiler.CompileResult._rebuild", "compiler_lock.global_compiler_lock._lock"]
)
def test_a_private_name_that_numba_drops_stops_the_first_step(name):
    program = f"""
import numba, numpy as np, oarlock as ol
del numba.core.{name}
w = np.zeros(1)
try:
    ol.optimizer.SGD(1.0, [w]).apply_gradients([(w, np.ones(1))])
except RuntimeError as error:
    print(error)
"""
    member = name.partition(".")[2]
    assert f"{member} exists, which does not hold for Numba" in python("-c", program)


@pytest.mark.parametrize(
    ("module", "decorate"), [(dispatcher, compiler.kernel), (ccallback, compiler.native)]
)
def test_a_cache_that_numba_keeps_elsewhere_is_noticed(module, decorate, monkeypatch):
    assert module.NullCache is caching.NullCache
    monkeypatch.setattr(module, "NullCache", lambda: None)
    with refused("_cache", "Numba"):
        decorate(lambda: None)


def test_an_intrinsic_that_hides_its_name_is_noticed(monkeypatch):
    monkeypatch.setattr(extending._Intrinsic, "__repr__", lambda self: "<intrinsic>")
    with refused("_name", "Numba"):
        compiler.primitive()(lambda typing: None)


def test_an_unknown_target_and_unreadable_features_are_noticed():
    codegen = SimpleNamespace(magic_tuple=lambda: ("triple", "+f16c", "znver4"))
    context = SimpleNamespace(codegen=lambda: codegen)
    with refused("context", "Numba"):
        compiler.on_gpu(context)
    with refused("features", "Numba"):
        compiler.cpu_has(context, "f16c")


def test_a_moved_data_pointer_is_noticed(monkeypatch):
    monkeypatch.setattr(devices, "_DATA_OFFSET", devices._DATA_OFFSET + 8)
    with refused("data pointer", "NumPy"):
        devices._check_array_struct()


def test_another_layout_of_a_dlpack_tensor_is_noticed(monkeypatch):
    data, device, *others = dlpack._Tensor._fields_

    class Shifted(ctypes.Structure):
        _fields_ = (device, data, *others)

    export = dlpack._export

    def shifted(producer):
        capsule, tensor, read_only = export(producer)
        return capsule, Shifted.from_address(ctypes.addressof(tensor)), read_only

    monkeypatch.setattr(dlpack, "_export", shifted)
    dlpack._check_structs.cache_clear()
    with refused("dlpack.h", "NumPy"):
        dlpack.host_array(np.zeros(1))


def test_a_struct_sigaction_that_outgrows_its_buffer_is_noticed(monkeypatch):
    monkeypatch.setattr(signals, "_Action", ctypes.c_char * 8)
    signals._check_action_size.cache_clear()
    with refused("sigaction", "Python"), signals.deferred():
        pass


@pytest.mark.parametrize("renamed", ["LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"])
def test_a_renamed_instruction_is_noticed(renamed, monkeypatch):
    instructions = dis.get_instructions

    def without(code):
        return [each for each in instructions(code) if each.opname != renamed]

    monkeypatch.setattr(dis, "get_instructions", without)
    freezing._check_bytecode.cache_clear()
    with refused("bytecode", "Python"):
        freezing.frozen(lambda: None)


def test_a_primitive_gives_every_target_one_emitter_for_a_signature():
    @compiler.primitive()
    def identity(typing, value):
        return value(value), lambda *_: None

    def emitter(target, kind):
        return identity._defn(target, kind)[1]

    assert emitter("cpu", numba.int64) is emitter("cuda", numba.int64)
    assert emitter("cpu", numba.int64) is not emitter("cpu", numba.float64)
