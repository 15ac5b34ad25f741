"""Letting a product add a bias and rectify, while its sums are still at hand.

The results are bit for bit those of the separate steps.
"""

import collections
from collections.abc import Collection

from oarlock._kernels.operations.products import BIAS, Product
from oarlock._kernels.operations.recorder import Step
from oarlock._kernels.operations.views import Buffer, View


def _is_all_of(view: View, product: View) -> bool:
    same = (view.buffer, view.size, view.dtype) == (product.buffer, product.size, product.dtype)
    return same and view.is_contiguous


def _absorb(product: Step, step: Step) -> bool:
    """Give a product the work of the next step, which alone reads its result, if it can be."""
    assert isinstance(product.call, Product)
    written = product.arrays[-1]
    *operands, result = (each for each in step.arrays if each is not None)
    assert written is not None
    others = [each for each in operands if not _is_all_of(each, written)]
    if product.call.rectifies or len(others) != len(operands) - 1 or result.dtype != written.dtype:
        return False
    if step.role == "add":
        (bias,) = others
        is_row = bias.shape[-1:] == written.shape[1:] and bias.strides[::-1] in (
            (written.itemsize,),
            (written.itemsize, 0),
        )
        if product.arrays[BIAS] is not None or not is_row or bias.dtype != written.dtype:
            return False
        product.arrays[BIAS] = bias
    elif step.role == "relu":
        product.call.rectifies = 1
    else:
        return False
    product.arrays[-1] = result.laid_out(written.shape, written.strides)
    return True


def folded(steps: list[Step], results: Collection[Buffer]) -> list[Step]:
    """Return the steps that are left. The buffers of ``results`` must be written as they are."""
    views = (view for step in steps for view in step.arrays if view is not None)
    uses = collections.Counter([*(view.buffer for view in views), *results])
    left: list[Step] = []
    for step in steps:
        written = left[-1].arrays[-1] if left and left[-1].role == "product" else None
        is_used_once = written is not None and uses[written.buffer] == 2
        if not (is_used_once and step.role in ("add", "relu") and _absorb(left[-1], step)):
            left.append(step)
    return left
