"""Feed ``load`` malformed files whose checksums are right, under caps on memory and time.

Run as ``python -m tests.serialization.fuzz COUNT``. It prints how many loaded and how many were
refused; any error but the documented one ends it.
"""

import io
import json
import random
import resource
import sys
from pathlib import Path

import oarlock as ol
from tests.serialization.common import forge

ODD = [
    *(None, True, -1, 0, 1, 2**31, 2**40, 2**63, 10**400, 0.5, float("nan"), "", "F64", "tensor"),
    *([], [0], [[]], [2**40], [0, 2**62, 2**62], [-1, -6], [1] * 65, [0, 2**40], {}, {"a": 1}),
    *({"array": "missing"}, {"scalar": "tensor"}, {"dict": [[[], 1]]}, {"tuple": 5}, {"float": []}),
]


def places(node):
    """Yield each container in a JSON value with each of its keys."""
    if isinstance(node, list | dict):
        for key in range(len(node)) if isinstance(node, list) else node:
            yield node, key
            yield from places(node[key])


def files(count):
    good = Path(__file__).with_name("version1.safetensors").read_bytes()
    start = 8 + int.from_bytes(good[:8], "little")
    rng = random.Random(0)
    for _ in range(count):
        entries = json.loads(good[8:start])
        tree = json.loads(entries.pop("__metadata__")["oarlock.tree"])
        container, key = rng.choice(list(places(rng.choice([entries, tree]))))
        if rng.random() < 0.2:
            del container[key]
        else:
            container[key] = rng.choice(ODD)
        yield forge(json.dumps(tree), entries, good[start:])
    for tree in "[" * 10**6, "[" * 200 + "]" * 200, "9" * 10**6, None, 5:
        yield forge(tree, {})
    for shape, end in ([2**40], 2**40), ([0, 2**62, 2**62], 0), ([2**62] * 10**5, 0):
        yield forge("0", {"w": {"dtype": "U8", "shape": shape, "data_offsets": [0, end]}})
    # Ten thousand names for one megabyte, in the tree and then in the table.
    entry = {"dtype": "U8", "shape": [2**20], "data_offsets": [0, 2**20]}
    yield forge(json.dumps([{"tensor": "w"}] * 10**4), {"w": entry}, bytes(2**20))
    yield forge("0", dict.fromkeys(map(str, range(10**4)), entry), bytes(2**20))


def main(count):
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (20 + count // 100,) * 2)
    loaded = refused = 0
    for content in files(count):
        try:
            ol.load(io.BytesIO(content))
            loaded += 1
        except ValueError as error:
            if not str(error).startswith(("the file is damaged", "the file is truncated")):
                raise
            refused += 1
    print(loaded, refused)


if __name__ == "__main__":
    main(int(sys.argv[1]))
