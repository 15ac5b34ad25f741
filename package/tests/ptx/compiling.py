"""Compiling and assembling a kernel for real GPUs, with no driver."""

import re
from typing import NamedTuple

from oarlock._runtime import cuda_launch, devices

CAPABILITIES = [(8, 0), (9, 0)]


class Compiled(NamedTuple):
    ptx: str
    registers: int
    spilled: int


def linked(code, *options):
    """Return what nvJitLink, which also makes the code that a card runs, gives and says."""
    from cuda.bindings import nvjitlink

    options = [*options, "-lto", "-no-cache"]
    handle = nvjitlink.create(len(options), options)
    nvjitlink.add_data(handle, nvjitlink.InputType.LTOIR, code, len(code), "kernel")
    nvjitlink.complete(handle)
    if "-ptx" in options:
        text = bytearray(nvjitlink.get_linked_ptx_size(handle))
        nvjitlink.get_linked_ptx(handle, text)
    else:
        text = bytearray(nvjitlink.get_info_log_size(handle))
        nvjitlink.get_info_log(handle, text)
    nvjitlink.destroy(handle)
    return text.decode()


def compiled(kernel):
    """Yield a kernel's code for each capability."""
    kernel = cuda_launch.compilable(kernel)
    for major, minor in CAPABILITIES:
        signature, target = cuda_launch.signature_of(kernel), f"sm_{major}{minor}"
        code, _ = devices.cuda().compile(
            kernel, signature, device=False, abi="numba", cc=(major, minor), output="ltoir"
        )
        ptx = linked(code, f"-arch={target}", "-ptx")
        log = linked(code, f"-arch={target}", "-verbose", "-Xptxas=-v")
        assert f".target {target}" in ptx
        spills = re.findall(r"(\d+) bytes spill", log)
        assert spills, log
        yield Compiled(ptx, int(re.search(r"Used (\d+) registers", log)[1]), sum(map(int, spills)))


def vector_bytes(ptx, operation):
    accesses = re.findall(rf"\b{operation}\.global(?:\.nc)?\.v([24])\.[a-z](\d+)", ptx)
    return sum(16 for count, bits in accesses if int(count) * int(bits) == 128)
