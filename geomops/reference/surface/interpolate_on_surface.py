"""The specification of how values at the vertices are carried to points on the faces."""

import math
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.checks import as_tensor
from geomops.common.surface import Location
from geomops.prepared.topology import Topology


def formula(values: Tensor, faces: Tensor, face: Tensor, barycentric: Tensor) -> Tensor:
    *batch, count, _ = values.shape
    # A bad index would stop the GPU for the whole process, so it is clamped, and gives NaN.
    known = face.clamp(0, faces.shape[0] - 1)
    corners = faces[known].clamp(0, count - 1)
    is_bad, missed = (known != face)[..., None] | (corners != faces[known]), (face == -1)[..., None]
    rows = corners + count * torch.arange(math.prod(batch), device=values.device).view(*batch, 1, 1)
    weights = torch.where(missed, 0, torch.where(is_bad, math.nan, barycentric))
    return torch.where(missed, 0, (values.flatten(0, -2)[rows] * weights[..., None]).sum(-2))


def interpolate_on_surface(values: Tensor, faces: Any, location: Location) -> Tensor:
    """`geomops.interpolate_on_surface` in plain PyTorch."""
    faces = faces.faces if isinstance(faces, Topology) else as_tensor(faces)
    return formula(values, faces.to(values.device), location.face, location.barycentric).to(values.dtype)
