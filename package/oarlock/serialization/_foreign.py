"""Safetensors files that other programs wrote, which have arrays but no tree and no checksums."""

import io
import json
import re

import numpy as np

from oarlock._dtypes import Array
from oarlock.serialization import _container
from oarlock.serialization._container import METADATA, UnreadableError, parsing

_PACKED = ("F4", "F6_E2M3", "F6_E3M2")


def is_foreign(file: io.BufferedIOBase) -> bool:
    """Say whether a file starts as safetensors do, but not as Oarlock's own."""
    file.seek(0)
    start = file.read(8 + len(_container.MAGIC))
    ours = _container.MAGIC.startswith(start[8:])
    return not ours and re.match(rb".{4}\0{4}\s*\{", start, re.DOTALL) is not None


def read(file: io.BufferedIOBase) -> dict[str, Array]:
    """Return the arrays, in the order of the header."""
    header, size = _container.read_header(file)
    # Damage to the start of our own file must not turn its checksums off.
    if b'"oarlock.tree":' in header or b'"oarlock.crc32":' in header:
        raise UnreadableError("damaged: its version is unreadable")
    with parsing():
        entries = dict(json.loads(header))
        entries.pop(METADATA, None)
        for name, entry in entries.items():
            if entry["dtype"] in _PACKED:
                raise UnreadableError(
                    f"unsupported: {name!r} is {entry['dtype']}, whose elements share bytes"
                )
        stored = dict(sorted(entries.items(), key=lambda item: item[1]["data_offsets"]))
        arrays = _container.allocate(stored, size)
    for name, array in arrays.items():
        if file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            raise UnreadableError(f"truncated: it ends inside {name!r}")
    return {name: arrays[name] for name in entries}
