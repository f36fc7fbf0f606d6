"""Coarser and coarser versions of a mesh, with the matrices that move features between them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.checks import as_tensor, check_finite_vertices, check_floating, check_shape, optional_module
from ..ops.mesh_sdf import closest_points
from ..prepared.spirals import spiral_indices
from ..prepared.topology import as_faces


class MeshHierarchy(NamedTuple):
    vertices: list[Tensor]  # Per level, the finest first.
    faces: list[Tensor]
    down: list[Tensor]  # Sparse (V_coarse, V_fine): each coarse vertex is one fine vertex.
    up: list[Tensor]  # Sparse (V_fine, V_coarse): the barycentric weights of the closest coarse point.

    def spirals(self, length: int = 9, *, order: str, dilation: int = 1) -> list[Tensor]:
        """The spirals of every level but the coarsest, as `nn.MeshAutoencoder` takes them."""
        levels = zip(self.vertices[:-1], self.faces, strict=False)
        return [
            spiral_indices(vertices, faces, length, order=order, dilation=dilation)
            for vertices, faces in levels
        ]


def _decimate(vertices: Tensor, faces: Tensor, factor: float) -> tuple[Tensor, Tensor]:
    """Which vertices are kept, and the faces over them."""
    simplify = optional_module("fast_simplification", "mesh_hierarchy").simplify
    # The library's error thresholds are absolute.
    unit = (vertices - vertices.mean(0)) / (vertices.amax(0) - vertices.amin(0)).max()
    wanted = round(len(faces) / factor)
    points, triangles = map(as_tensor, simplify(unit.numpy(), faces.numpy(), target_count=max(wanted, 1)))
    if not 0 < len(triangles) < len(faces) or wanted < 4:
        raise ValueError(
            f"a mesh of {len(faces)} faces cannot be decimated by {factor}; use fewer or smaller factors"
        )
    closest = closest_points(points.double(), unit, faces, signed=False)
    return faces[closest.face, closest.barycentric.argmax(1)], triangles.long()


def _matrix(columns: Tensor, values: Tensor, width: int) -> Tensor:
    rows = torch.arange(len(columns)).unsqueeze(1).expand_as(columns)
    used = values != 0
    indices = torch.stack([rows[used], columns[used]])
    return torch.sparse_coo_tensor(
        indices, values[used], (len(columns), width), check_invariants=True
    ).coalesce()


def mesh_hierarchy(vertices: Any, faces: Any, factors: Sequence[float] = (4, 4, 4, 4)) -> MeshHierarchy:
    """One coarser level per factor, by quadric decimation (needs fast-simplification). The result is on CPU."""
    vertices = as_tensor(vertices).detach().cpu()
    check_floating("vertices", vertices)
    check_shape("vertices", vertices, "V", 3)
    check_finite_vertices(vertices)
    if not all(factor > 1 for factor in factors):
        raise ValueError(f"each of factors must be above 1, got {tuple(factors)}")
    levels = MeshHierarchy([vertices], [as_faces(faces, len(vertices))[0].cpu().long()], [], [])
    for factor in factors:
        fine = levels.vertices[-1]
        kept, triangles = _decimate(fine.double(), levels.faces[-1], factor)
        closest = closest_points(fine.double(), fine[kept].double(), triangles, signed=False)
        levels.vertices.append(fine[kept])
        levels.faces.append(triangles)
        levels.down.append(_matrix(kept.unsqueeze(1), fine.new_ones(len(kept), 1), len(fine)))
        levels.up.append(_matrix(triangles[closest.face], closest.barycentric.to(fine.dtype), len(kept)))
    return levels
