"""Coarser and coarser versions of a mesh, with the matrices that move features between them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime.checks import as_tensor, check_finite_vertices, check_floating, check_shape
from geomops._runtime.native import run_cpu
from geomops.ops.mesh_query.mesh_sdf import closest_points
from geomops.ops.surface.vertex_normals import vertex_normals
from geomops.prepared.spirals import spiral_indices
from geomops.prepared.topology import Topology, as_faces

_SAMPLES_PER_FACE = 32


class MeshHierarchy(NamedTuple):
    """The levels of a mesh, the finest first, and the matrices between each level and the next.

    Attributes:
        vertices: (V, 3) for each level.
        faces: (F, 3) int64 for each level.
        down: sparse (V_coarse, V_fine). Each coarse vertex is one of the fine vertices.
        up: sparse (V_fine, V_coarse). Each row holds the barycentric weights of the closest coarse point.
    """

    vertices: list[Tensor]
    faces: list[Tensor]
    down: list[Tensor]
    up: list[Tensor]

    def spirals(self, length: int = 9, *, order: str, dilation: int = 1) -> list[Tensor]:
        """The spirals of every level but the coarsest, as `nn.MeshAutoencoder` takes them.

        `length`, `order` and `dilation` are those of `spiral_indices`.
        """
        levels = zip(self.vertices[:-1], self.faces, strict=False)
        return [
            spiral_indices(vertices, faces, length, order=order, dilation=dilation)
            for vertices, faces in levels
        ]


def _surface_samples(vertices: Tensor, faces: Tensor) -> Tensor:
    """The used vertices and the faces' centres, shuffled so that any number of the first cover the surface."""
    samples = torch.cat([vertices[faces.unique()], vertices[faces].mean(1)])
    return samples[torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))]


def _decimate(vertices: Tensor, faces: Tensor, factor: float, samples: Tensor) -> tuple[Tensor, Tensor]:
    """Which vertices are kept, in order, and the faces over them. The vertices are float64 and of unit size."""
    used = len(faces.unique())
    wanted = min(round(used / factor), used - 1)
    normals = vertex_normals(vertices, Topology(faces, len(vertices)))
    faces, coarse = faces.int(), torch.empty_like(faces, dtype=torch.int32)
    coarse = coarse[: run_cpu("decimate", vertices, normals, faces, wanted, coarse)]
    reached = len(coarse.unique())
    if reached != wanted:
        raise ValueError(
            f"a mesh of {used} vertices cannot be decimated by {factor} to {wanted}: its pieces, holes and "
            f"non-manifold places need {reached}. Use fewer or smaller factors. If its faces do not share "
            "vertices, call geomops.weld first"
        )
    samples = samples[: _SAMPLES_PER_FACE * len(coarse)]
    nearest = closest_points(samples, vertices, coarse, signed=False).face
    run_cpu("fit_decimated", vertices, normals, faces, samples, nearest, coarse)
    return coarse.long().unique(return_inverse=True)


def _matrix(columns: Tensor, values: Tensor, width: int) -> Tensor:
    rows = torch.arange(len(columns)).unsqueeze(1).expand_as(columns)
    used = values != 0
    indices = torch.stack([rows[used], columns[used]])
    return torch.sparse_coo_tensor(
        indices, values[used], (len(columns), width), check_invariants=True
    ).coalesce()


def mesh_hierarchy(vertices: Any, faces: Any, factors: Sequence[float] = (4, 4, 4, 4)) -> MeshHierarchy:
    """One coarser level for each of the factors, by quadric decimation of (V, 3) vertices and (F, 3) faces.

    A level has round(n / factor) of the n vertices that the faces of the level before use. It keeps the mesh's
    pieces, holes and handles, so a manifold stays one; where that takes more vertices, this raises ValueError.
    The faces may be a `Topology`. The result is on CPU.

    Example:
        >>> levels = geomops.mesh_hierarchy(*geomops.icosphere(2), factors=(3, 2))
        >>> [len(vertices) for vertices in levels.vertices], levels.down[0].shape
        ([162, 54, 27], torch.Size([54, 162]))
    """
    vertices = as_tensor(vertices).detach().cpu()
    check_floating("vertices", vertices)
    check_shape("vertices", vertices, "V", 3)
    check_finite_vertices(vertices)
    if not all(factor > 1 for factor in factors):
        raise ValueError(f"each of factors must be above 1, got {tuple(factors)}")
    faces = as_faces(faces, len(vertices))[0].cpu().long()
    levels = MeshHierarchy(vertices=[vertices], faces=[faces], down=[], up=[])
    triangles = faces[(faces != faces.roll(1, 1)).all(1)]
    if len(triangles) == 0:
        raise ValueError("faces must hold a triangle of three different vertices")
    lower, upper = vertices[triangles.unique()].double().aminmax(dim=0)
    unit = ((vertices.double() - lower) / (float((upper - lower).max()) or 1)).contiguous()
    # Every level is fitted to the finest, so that errors do not add up.
    samples = _surface_samples(unit, triangles)
    for factor in factors:
        fine = levels.vertices[-1]
        kept, triangles = _decimate(unit, triangles, factor, samples)
        unit = unit[kept]
        closest = closest_points(fine.double(), fine[kept].double(), triangles, signed=False)
        levels.vertices.append(fine[kept])
        levels.faces.append(triangles)
        levels.down.append(_matrix(kept.unsqueeze(1), fine.new_ones(len(kept), 1), len(fine)))
        levels.up.append(_matrix(triangles[closest.face], closest.barycentric.to(fine.dtype), len(kept)))
    return levels
