"""Blocks of GPU memory that the host fills for each step, with no allocation and no wait."""

import numpy as np

from oarlock._dtypes import Array
from oarlock._runtime import devices, transfers

#: How many steps may be waiting on the GPU before the host must wait too.
DEPTH = 4


class Upload:
    """Pinned bytes on the host, and a block at least as large on the current device."""

    def __init__(self, host_bytes: int, device_bytes: int, place: str) -> None:
        self.host = transfers.pinned(host_bytes)
        self.device = devices.empty(device_bytes, np.dtype(np.uint8), place)
        self._simulated = devices.simulated()
        if not self._simulated:
            self._cuda = devices.cupy_module().cuda
            self._finished = self._cuda.Event(disable_timing=True)

    def send(self, size: int) -> Array:
        """Queue a copy of the first bytes on the current stream, and return the GPU's block."""
        if self._simulated:
            self.device[:size] = self.host[:size]
        else:
            stream = self._cuda.get_current_stream()
            target = devices.pointer(self.device)
            target.copy_from_host_async(devices.address(self.host), size, stream)
        return self.device

    def finish(self) -> None:
        """Note that all the work which uses the block is now on the current stream."""
        if not self._simulated:
            self._finished.record(self._cuda.get_current_stream())

    def wait(self) -> None:
        """Return once that work is done."""
        if not self._simulated and not self._finished.done:
            self._finished.synchronize()


class Uploads:
    """A few blocks that are used in turn, so that steps on different streams share none."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._blocks: list[Upload] = []
        self._turn = 0
        self._taken = False

    def __del__(self) -> None:
        self.wait()  # the GPU may not have read the pinned bytes yet

    def next(self, host_bytes: int, device_bytes: int) -> Upload:
        """Return a block of at least these sizes that the GPU has done with."""
        blocks = self._blocks
        if not blocks or blocks[0].host.size < host_bytes or blocks[0].device.size < device_bytes:
            self.wait()
            if blocks:  # so that steps on changing parameters soon stop allocating
                host_bytes = max(2 * host_bytes, blocks[0].host.size)
                device_bytes = max(2 * device_bytes, blocks[0].device.size)
            self._blocks = [Upload(host_bytes, device_bytes, self._place) for _ in range(DEPTH)]
        self._turn = (self._turn + 1) % DEPTH
        block = self._blocks[self._turn]
        block.wait()
        self._taken = True
        return block

    def finish(self) -> None:
        """Note that all the work which uses the latest block is now on the current stream."""
        if self._taken:
            self._blocks[self._turn].finish()
            self._taken = False

    def wait(self) -> None:
        """Return once the GPU has done with every block."""
        for block in self._blocks:
            block.wait()
