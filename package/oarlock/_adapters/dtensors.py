"""PyTorch's distributed tensors. Nothing here imports torch.distributed."""

import sys

from oarlock._adapters.frameworks import Foreign


def is_distributed(tensor: object) -> bool:
    """Say whether something is a DTensor."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(tensor: Foreign) -> Foreign:
    """Return the tensor that a DTensor holds on this rank, once any collective has filled it."""
    local = tensor._local_tensor
    pending = sys.modules["torch.distributed._functional_collectives"].AsyncCollectiveTensor
    return local.wait() if isinstance(local, pending) else local


def check_parameter(parameter: Foreign) -> None:
    """Refuse a DTensor whose ranks do not hold its very elements."""
    if any(placement.is_partial() for placement in parameter.placements):
        raise ValueError(
            f"a parameter has the placements {parameter.placements}, so no rank holds its "
            "values; redistribute it to Shard or Replicate"
        )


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
