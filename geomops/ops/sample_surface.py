"""Random points on a mesh."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.checks import as_count
from ..prepared.topology import Topology
from .face_geometry import face_areas
from .laplacian_loss import widened


class SurfaceSamples(NamedTuple):
    points: Tensor  # (..., N, 3)
    face: Tensor  # (..., N) int64
    barycentric: Tensor  # (..., N, 3)


def sample_surface(
    vertices: Tensor, topology: Topology, count: int, *, generator: torch.Generator | None = None
) -> SurfaceSamples:
    """`count` points per mesh, uniform by area. They move with the vertices; the choice of faces is constant.

    A packed topology adds an axis of meshes: the points are (..., meshes, N, 3).
    """
    vertices, count = widened("vertices", vertices, topology), as_count("count", count)
    areas = face_areas(vertices.detach(), topology)
    wide = torch.float32 if areas.is_mps else torch.float64  # A float32 sum would skip small faces.
    meshes, batch = len(topology.sizes), areas.shape[:-1]
    face_meshes = None if topology.vertex_meshes is None else topology.vertex_meshes[topology.faces[:, 0]]
    if face_meshes is None:
        totals = areas.sum(-1, keepdim=True, dtype=wide)
    else:
        totals = areas.new_zeros((*batch, meshes), dtype=wide).index_add(-1, face_meshes, areas.to(wide))
    if areas.shape[-1] == 0 or (
        totals.is_cpu and not torch.compiler.is_compiling() and not (totals > 0).all()
    ):
        raise ValueError("vertices must give every mesh a finite, positive area to sample")
    # Mesh m owns the stretch from m to m + 1.
    cumulative = (areas / (totals if face_meshes is None else totals[..., face_meshes])).cumsum(-1)
    random = torch.rand((3, *batch, meshes, count), generator=generator, dtype=wide, device=areas.device)
    positions = (random[0] + torch.arange(meshes, device=areas.device).unsqueeze(-1)).flatten(-2)
    face = torch.searchsorted(cumulative, positions, right=True).clamp_max(areas.shape[-1] - 1)
    root, turn = random[1].flatten(-2).sqrt(), random[2].flatten(-2)
    barycentric = torch.stack([1 - root, root * (1 - turn), root * turn], dim=-1).to(vertices.dtype)
    corners = vertices.gather(-2, topology.faces[face].flatten(-2).unsqueeze(-1).expand(*batch, -1, 3))
    points = (corners.unflatten(-2, (meshes * count, 3)) * barycentric.unsqueeze(-1)).sum(-2)
    if face_meshes is None:
        return SurfaceSamples(points, face, barycentric)
    return SurfaceSamples(
        *(part.unflatten(len(batch), (meshes, count)) for part in (points, face, barycentric))
    )
