"""PyTorch's distributed tensors. Nothing here imports torch.distributed."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from oarlock._adapters.frameworks import Foreign
from oarlock._dtypes import Array
from oarlock._engine.shards import Shard, Split
from oarlock._runtime import devices

if TYPE_CHECKING:
    import torch


@dataclasses.dataclass(frozen=True)
class GroupRanks:
    """The ranks of a process group, whose collectives take tensors on one device."""

    group: "torch.distributed.ProcessGroup"
    device: "torch.device | str"

    def _tensor(self, array: Array) -> Foreign:
        return sys.modules["torch"].from_dlpack(array).to(self.device)

    def gather(self, array: Array) -> Array:
        own = self._tensor(array)
        stack = own.new_empty((self.group.size(), *own.shape))
        sys.modules["torch.distributed"].all_gather(list(stack), own, self.group)
        return devices.move(devices.adopt(stack), devices.place_of(array))

    def reduce(self, array: Array, *, largest: bool) -> Array:
        distributed = sys.modules["torch.distributed"]
        tensor = self._tensor(array)
        operation = distributed.ReduceOp.MAX if largest else distributed.ReduceOp.SUM
        distributed.all_reduce(tensor, operation, self.group)
        return devices.move(devices.adopt(tensor), devices.place_of(array))


def is_distributed(tensor: object) -> bool:
    """Say whether something is a DTensor."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(tensor: Foreign) -> Foreign:
    """Return the tensor that a DTensor holds on this rank, once any collective has filled it."""
    local = tensor._local_tensor
    pending = sys.modules["torch.distributed._functional_collectives"].AsyncCollectiveTensor
    return local.wait() if isinstance(local, pending) else local


def check_parameter(parameter: Foreign) -> None:
    """Refuse a DTensor of which this rank does not hold a block of the very elements."""
    if any(placement.is_partial() for placement in parameter.placements):
        raise ValueError(
            f"a parameter has the placements {parameter.placements}, so no rank holds its "
            "values; redistribute it to Shard or Replicate"
        )
    if parameter.device_mesh.get_coordinate() is None:
        raise ValueError(
            f"a parameter is on {parameter.device_mesh}, which this rank is not part of; give "
            "each rank only the parameters of its own meshes"
        )
    shard_of(parameter)


def _unknown_layout(parameter: Foreign) -> ValueError:
    return ValueError(
        f"a parameter of shape {list(parameter.shape)} with the placements {parameter.placements} "
        "is not cut as torch.chunk would cut it among its ranks in order; make it with "
        "distribute_tensor or fully_shard, on a mesh from init_device_mesh"
    )


def _cuts(parameter: Foreign) -> list[tuple[int, int]]:
    """Return each dimension of the mesh that cuts a tensor, with its axis, in the order of cutting.

    That is the mesh's order, but FSDP cuts what tensor parallelism has left: a strided shard.
    """
    mesh = parameter.device_mesh
    cuts: list[tuple[int, int]] = []
    for dimension, placement in reversed(list(enumerate(parameter.placements))):
        if placement.is_replicate() or mesh.size(dimension) == 1:
            continue
        if not hasattr(placement, "dim"):
            raise _unknown_layout(parameter)
        axis = placement.dim % parameter.ndim
        factor = getattr(placement, "split_factor", 1)
        if factor == 1:
            cuts.insert(0, (dimension, axis))
        elif factor == math.prod(mesh.size(later) for later, cut in cuts if cut == axis):
            cuts.append((dimension, axis))
        else:
            raise _unknown_layout(parameter)
    return cuts


def shard_of(parameter: Foreign) -> Shard | None:
    """Return where a DTensor's local part lies in it, or None if this rank holds it all."""
    mesh = parameter.device_mesh
    local = local_part(parameter)
    # FSDP may keep its shards on the host, though the mesh's collectives take tensors on a GPU.
    device = local.device if local.device.type == mesh.device_type else mesh.device_type
    shape = list(parameter.shape)
    splits = []
    for dimension, axis in _cuts(parameter):
        count, own = mesh.size(dimension), mesh.get_coordinate()[dimension]
        if own != mesh.get_local_rank(dimension):
            raise _unknown_layout(parameter)
        longest = -(-shape[axis] // count)
        sizes = tuple(max(0, min(longest, shape[axis] - at * longest)) for at in range(count))
        splits.append(Split(GroupRanks(mesh.get_group(dimension), device), axis, sizes, own))
        shape[axis] = sizes[own]
    if shape != list(local.shape):
        raise _unknown_layout(parameter)
    pairs = (2,) if parameter.is_complex() else ()
    return Shard((*parameter.shape, *pairs), tuple(splits)) if splits else None


def around(
    local: Foreign, parameter: Foreign, placements: Sequence[object], shape: Sequence[int]
) -> Foreign:
    """Return a DTensor on a parameter's mesh that shares a tensor's memory, wherever that is.

    ``DTensor.from_local`` would copy offloaded state to the mesh's device.
    """
    whole = local.new_empty(shape, device="meta")
    model = parameter._spec
    meta = model.tensor_meta._replace(shape=whole.shape, stride=whole.stride(), dtype=whole.dtype)
    spec = type(model)(model.mesh, tuple(placements), tensor_meta=meta)
    return sys.modules["torch.distributed.tensor"].DTensor(local, spec, requires_grad=False)


def placed_like(parameter: Foreign, gradient: Foreign) -> Foreign:
    """Return a DTensor gradient with the placements of its parameter."""
    if gradient.device_mesh != parameter.device_mesh:
        raise ValueError(
            f"a gradient is on {gradient.device_mesh} but its parameter is on "
            f"{parameter.device_mesh}; move it"
        )
    if gradient.placements == parameter.placements:
        return gradient
    return gradient.detach().redistribute(placements=parameter.placements)
