"""The records through which Python and the kernels talk. Every field is eight bytes wide."""

import numpy as np

MAX_SETTINGS = 12
#: The constants of an element start with scale, low, high, l1, l2 and 1; the rule's follow.
FRONT, MAX_COEFFICIENTS = 6, 15

#: The passes that a row may have a kernel for. MAP and APPLY surround `Entry.transform`.
NORM, REDUCE, UPDATE, MAP, APPLY = PASSES = range(5)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


ROW = np.dtype(
    [
        # The addresses of the streams. A row without a gradient is left out of the step.
        *_fields(np.int64, "grad param master slot0 slot1 slot2 slot3 direction"),
        *_fields(np.int64, "length step seed joint grad_bytes param_bytes"),
        # A first slot with a history: `laps` arrays, `lap_bytes` apart, from `ring` on.
        *_fields(np.int64, "ring laps lap_bytes"),
        # A sparse gradient: `listed` sorted indices at `rows`, each of `width` elements.
        *_fields(np.int64, "rows listed width lazy"),
        # Results that are not finite: the address of a word to set, whether this step leaves the
        # whole tensor alone, and where a GPU that counts the steps keeps this row's count.
        *_fields(np.int64, "report held counter"),
        # The row's share of the pass under way.
        *_fields(np.int64, "work first_chunk end_chunk"),
        # On the CPU: C functions, strided walks, and what the arrays looked like when bound.
        *_fields(np.int64, "settle route buffers param_walk grad_walk param_look grad_look stale"),
        ("kernels", np.int64, len(PASSES)),
        *_fields(np.float64, "rate_factor gain l1 l2 low high clip_norm"),
        *_fields(np.float64, "scale norm param_norm direction_norm"),
        ("settings", np.float64, MAX_SETTINGS),
        # Both widths are kept, so that a float32 kernel needs no float64 instruction.
        ("wide", np.float64, FRONT + MAX_COEFFICIENTS),
        ("narrow", np.float32, FRONT + MAX_COEFFICIENTS),
    ],
    align=True,
)
ROW_BYTES = ROW.itemsize
assert ROW.fields is not None
KERNELS, SETTINGS, WIDE, NARROW = (
    ROW.fields[name][1] for name in ("kernels", "settings", "wide", "narrow")
)

JOB = np.dtype(
    [
        *_fields(np.int64, "table count guarded reduces transforms partials extents extent_count"),
        *_fields(np.int64, "board sweep task phase first last chunks grain"),
        *_fields(np.float64, "rate unscale"),
    ],
    align=True,
)
