"""What the references take, picked out of an op's batch or pack of meshes."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from geomops.prepared.triangle_tree import FIRST_FACE, Weighting, mesh_records, weightings

from .arguments import IndexedMeshes, mesh_count
from .kernel_inputs import structure_of


def item_and_mesh(a: IndexedMeshes, batch: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Which vertices and which mesh each set of queries meets."""
    index = a.index
    if index is None:
        trees = a.vertices.shape[0] * mesh_count(a)
        index = a.faces.new_zeros((), dtype=torch.int64)
        if trees > 1:
            index = torch.arange(math.prod(batch), device=index.device).view(batch) % trees
    return index // mesh_count(a), index % mesh_count(a)


def corners_in_item(vertices: Tensor, item: Tensor, faces: Tensor) -> Tensor:
    """(..., N, 3, 3) corners of (..., N, 3) faces, each set in its own item of the vertices."""
    return vertices.flatten(0, 1)[faces + (item * vertices.shape[1])[..., None, None]]


def corners_of(a: IndexedMeshes, face: Tensor) -> Tensor:
    """The (..., P, 3, 3) corners of each query's face. Face -1 gets those of face 0."""
    (item, mesh), face = item_and_mesh(a, face.shape[:-1]), face.clamp_min(0)
    if a.tree is not None and mesh_count(a) > 1:
        face = face + mesh_records(a.tree, a.sizes)[:, FIRST_FACE][mesh.unsqueeze(-1)]
    return corners_in_item(a.vertices, item, a.faces[face])


def sets_by_mesh(
    a: IndexedMeshes, points: Tensor, sign: str = "none"
) -> Iterator[tuple[Tensor, Tensor, Weighting]]:
    """Mesh by mesh: a mask of the sets of points that meet it, their corners, and its weighting."""
    if points.numel() == 0:
        return
    batch, structure = points.shape[:-2], structure_of(a, sign)
    item, mesh = (x.expand(batch) for x in item_and_mesh(a, batch))
    each = weightings(structure.tree, structure.sizes, len(structure.faces))
    own_faces = structure.faces.split([len(weighting.weights) for weighting in each])
    for which in mesh.unique().tolist():
        sets = mesh == which
        yield sets, a.vertices[item[sets]][:, own_faces[which]], each[which]
