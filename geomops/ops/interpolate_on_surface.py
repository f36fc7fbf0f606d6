"""Values at the vertices, carried to points on the faces."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from .._runtime import torch_private as private
from .._runtime.checks import (
    as_tensor,
    at_least_float32,
    broadcast_batches,
    check_floating,
    check_integer,
    check_shape,
)
from ..prepared.topology import Topology


class Location(Protocol):
    """Points on a mesh, such as the result of `closest_points` or `sample_surface`."""

    @property
    def face(self) -> Tensor: ...

    @property
    def barycentric(self) -> Tensor: ...


def _check_arguments(values: Tensor, faces: Tensor, location: Location) -> None:
    check_floating("values", values)
    check_shape("values", values, ..., "V", "C")
    check_integer("faces", faces)
    check_shape("faces", faces, "F", 3)
    if not (hasattr(location, "face") and hasattr(location, "barycentric")):
        raise TypeError(f"location must have .face and .barycentric, got {type(location).__name__}")
    check_integer("location.face", location.face)
    check_shape("location.face", location.face, ..., "P")
    check_floating("location.barycentric", location.barycentric)
    check_shape("location.barycentric", location.barycentric, *location.face.shape, 3)
    for name, tensor in ("location.face", location.face), ("location.barycentric", location.barycentric):
        if tensor.device != values.device:
            raise ValueError(f"{name} is on {tensor.device}, but values is on {values.device}")
    if faces.shape[0] == 0 or values.shape[-2] == 0:
        raise ValueError(
            f"faces and values must not be empty, got {tuple(faces.shape)} and {tuple(values.shape)}"
        )


def interpolate_on_surface(values: Tensor, faces: Any, location: Location) -> Tensor:
    """Σᵢ barycentricᵢ · values[faces[face, i]] at each location, and zero where its face is -1.

    It is differentiable in the values and in the weights.

    Args:
        values: (..., V, C), such as colours, normals or skinning weights.
        faces: (F, 3), or a `Topology`.
        location: anything with `.face` (..., P) and `.barycentric` (..., P, 3). The batch shapes broadcast.

    Returns:
        (..., P, C) in the dtype of the values.

    Example:
        >>> found = geomops.closest_points(points, vertices, faces)
        >>> point_colors = geomops.interpolate_on_surface(vertex_colors, faces, found)
    """
    faces = faces.faces if isinstance(faces, Topology) else as_tensor(faces)
    _check_arguments(values, faces, location)
    faces, face = faces.to(values.device, non_blocking=values.is_cuda), location.face.long()
    *own, count, channels = values.shape
    batch = broadcast_batches(values=own, location=face.shape[:-1])

    # A bad index would stop the GPU for the whole process, so it is clamped, and gives NaN.
    corners = faces[face.clamp(0, faces.shape[0] - 1)].long()
    missed = (face == -1)[..., None]
    is_bad = (
        (corners < 0) | (corners >= count) | ((face < 0) | (face >= faces.shape[0]))[..., None]
    ) & ~missed
    if values.is_cpu and private.is_plain_eager() and is_bad.any():
        raise ValueError(
            f"location.face holds {int(face[is_bad.any(-1)][0])}, which is not one of the {faces.shape[0]} faces, "
            f"or has a corner outside the {count} rows of values"
        )
    wide = at_least_float32(values).flatten(0, -2)
    weights = torch.where(missed, 0, torch.where(is_bad, math.nan, location.barycentric.to(wide.dtype)))
    items = torch.arange(math.prod(own), device=values.device).view(*own, 1, 1)
    rows = corners.clamp(0, count - 1) + count * items
    shape = (*batch, face.shape[-1], channels)
    first, second, third = (wide.index_select(0, row.flatten()).view(shape) for row in rows.unbind(-1))
    total = (first * weights[..., :1]).addcmul(second, weights[..., 1:2]).addcmul(third, weights[..., 2:])
    return torch.where(missed, 0, total).to(values.dtype)
