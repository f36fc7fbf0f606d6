"""The first hit of each ray on a triangle mesh."""

from collections.abc import Sequence

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.argument_blocks import Block, named_tuple
from geomops._runtime.broadcasting import broadcast_batches
from geomops._runtime.checks import check_exact, check_shape
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.mesh_query import distance_limits
from geomops.common.point_queries import same_precision
from geomops.reference.mesh_query.cast_rays import first_faces, formula

from .arguments import IndexedMeshes, check_queries
from .formula_inputs import corners_of, sets_by_mesh
from .kernel_inputs import ChosenFaces, mesh_inputs


class _Rays(Block):
    origins: Tensor
    directions: Tensor


@named_tuple
class _Arguments(IndexedMeshes, _Rays):
    max_distance: float


class _CastRays(Op[_Arguments]):
    name = "cast_rays"
    Arguments = _Arguments
    exportable = False
    outputs = ("distance", "barycentric")
    intermediates = ("face",)
    differentiable = ("origins", "directions", "vertices")
    batched = ("origins", "directions", "index")
    forward_only = ("geometry",)

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_queries(a, "origins", a.origins, may_build=False)
        shape, dtype = a.origins.shape, a.origins.dtype
        check_exact("directions", a.directions, dtype, *shape)
        distance_limits(a.max_distance, signed=False)
        return (shape[:-1], dtype), (shape, dtype), (shape[:-1], torch.int64)

    def forward(self, a: _Arguments, results: Tensors) -> None:
        if len(a.vertices) > 0:
            rays = contiguous(a.origins, a.directions, a.index)
            native.run_native("cast_rays", *mesh_inputs(a), a.max_distance, *rays, *results)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (_, _, face), (needs_origins, needs_directions, needs_vertices) = results, needs
        by_origins, by_directions, _ = self.new_gradients(a, (needs_origins, needs_directions, False))
        chosen = ChosenFaces(a, face, needs_vertices)
        given = contiguous(a.origins, a.directions, a.index, *gradients)
        native.run_native("cast_rays_backward", *chosen.inputs, *given, by_origins, by_directions)
        return by_origins, by_directions, chosen.vertex_gradient()

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        (face,) = intermediates
        return formula(a.origins, a.directions, corners_of(a, face), face)

    def reference_intermediates(self, a: _Arguments) -> Tensors:
        face = torch.empty_like(a.origins[..., 0], dtype=torch.int64)
        for sets, corners, _ in sets_by_mesh(a, a.origins):
            face[sets] = first_faces(a.origins[sets], a.directions[sets], corners, a.max_distance)
        return (face,)


cast_rays_op = _CastRays()


def as_rays(origins: Tensor, directions: Tensor, vertices: Tensor) -> tuple[Tensor, Tensor]:
    """Both as (..., P, 3), in the dtype that the vertices are computed in."""
    origins = same_precision("origins", origins, "vertices", vertices)
    directions = same_precision("directions", directions, "vertices", vertices)
    check_shape("origins", origins, ..., 3)
    check_shape("directions", directions, ..., 3)
    if origins.dim() == directions.dim() == 1:
        raise ValueError("origins or directions must have shape (..., P, 3), but both are (3,)")
    if origins.shape == directions.shape:
        return origins, directions
    shape = broadcast_batches(origins=origins.shape[:-1], directions=directions.shape[:-1])
    return origins.expand(*shape, 3), directions.expand(*shape, 3)
