"""The promised orders, written out plainly and apart from the package."""

import hashlib

import numpy as np


def words(seed, epoch, count):
    digest = hashlib.shake_128(f"{seed} {epoch}".encode()).digest(8 * count)
    return [int.from_bytes(digest[8 * i : 8 * i + 8], "little") for i in range(count)]


def mix(values, key):
    values = (values ^ key) * 0x7FEB352D % 2**32
    return (values ^ values >> 15) * 0x846CA68B % 2**32


def feistel(n, seed, epoch, positions=None, rounds=8):
    """Return the items at some positions; fewer rounds give a weakened shuffle."""
    keys = [half for word in words(seed, epoch, 4) for half in divmod(word >> 1, 2**32)[::-1]]
    width = 2 ** ((n - 1).bit_length() // 2)
    height = -(-n // width)
    items = np.array(np.arange(n) if positions is None else positions, np.uint64)
    todo = np.arange(len(items))
    while len(todo):
        row, column = divmod(items[todo], width)
        for number, key in enumerate(keys[:rounds]):
            if number % 2:
                row = (row + mix(column, key) * height // 2**32) % height
            else:
                column = (column + mix(row, key) * width // 2**32) % width
        items[todo] = row * width + column
        todo = todo[items[todo] >= n]
    return items.astype(np.int64)


def order(n, seed, epoch):
    if n > 2048:
        return feistel(n, seed, epoch).tolist()
    keys = words(seed, epoch, n)
    return sorted(range(n), key=lambda i: (keys[i] ^ 2**63) // 2048)  # as signed numbers
