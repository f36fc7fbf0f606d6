"""Signed distance to a triangle mesh, and the closest point on it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.argument_blocks import named_tuple
from geomops._runtime.indices import INDEX_LIMIT
from geomops._runtime.layout import contiguous, new_tensor
from geomops._runtime.op import Op, Spec, Tensors
from geomops._runtime.torch_private import may_be_differentiated
from geomops.common.mesh_query import SIGNS, Closest, MaxDistance, query_options
from geomops.reference.mesh_query.mesh_sdf import choose, formula

from .arguments import (
    DistanceOptions,
    PointQuery,
    check_distance_options,
    check_queries,
    set_count,
    unprepared_query,
)
from .formula_inputs import corners_of, sets_by_mesh
from .kernel_inputs import ChosenFaces, mesh_inputs

# Fewer queries, in all or in each set, do not repay a sort on the GPU.
_SORTED_FROM, _SORTED_SETS_FROM = 2**16, 2**11
_MOST_CELL_NUMBERS = 129**3  # The finest sort counts into 128³ cells, and needs a little room for its totals.


@named_tuple
class _Arguments(DistanceOptions, PointQuery):
    needs_face: bool  # Look for the nearest face itself, not only for the distance to it.


def _room_to_sort(a: _Arguments) -> Tensor | None:
    """The GPU searches faster for neighbours together. Its sort has no fixed order, which could break ties."""
    count = a.points.numel() // 3
    if count < _SORTED_FROM or not a.points.is_cuda or torch.are_deterministic_algorithms_enabled():
        return None
    sets = set_count(a)
    if not _SORTED_SETS_FROM <= count // sets <= INDEX_LIMIT:
        return None
    # The sort takes one number for each query, and up to four cells for each.
    return new_tensor(a.points, (count + min(4 * count, sets * _MOST_CELL_NUMBERS),), torch.int32)


class _NearestFaceOp(Op[_Arguments]):
    Arguments = _Arguments
    exportable = False
    outputs: Sequence[str] = ("distance",)
    intermediates = ("face", "state")
    differentiable = ("points", "vertices")
    batched = ("points", "index")
    forward_only = ("geometry",)
    synchronises = True

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_queries(a, "points", a.points, may_build=self.synchronises)
        check_distance_options(a)
        shape, dtype = a.points.shape, a.points.dtype
        triples = [(shape, dtype)] * (len(self.outputs) - 1)
        return (shape[:-1], dtype), *triples, (shape[:-1], torch.int64), (shape[:-1], torch.uint8)

    def _four(self, tensors: Tensors) -> Tensors:
        """The kernels take a distance, weights, a point and a gradient, with None for those that this op lacks."""
        return [*tensors, *[None] * (4 - len(self.outputs))]

    def forward(self, a: _Arguments, results: Tensors) -> None:
        if a.vertices.shape[0] == 0:
            return
        *outputs, face, state = results
        options = SIGNS.index(a.sign), a.inside, a.outside, a.needs_face
        inputs = *mesh_inputs(a, a.sign), *options, *contiguous(a.points, a.index), _room_to_sort(a)
        native.run_native("mesh_sdf", *inputs, *self._four(outputs), face, state)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (*_, face, state), (needs_points, needs_vertices) = results, needs
        by_points = self.new_gradient("points", a.points) if needs_points else None
        chosen = ChosenFaces(a, face, needs_vertices)
        given = contiguous(a.points, a.index, state, *self._four(gradients))
        native.run_native("mesh_sdf_backward", *chosen.inputs, *given, by_points)
        return by_points, chosen.vertex_gradient()

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        face, state = intermediates
        return formula(a.points, corners_of(a, face), state, a.inside, a.outside)[: len(self.outputs)]

    def reference_intermediates(self, a: _Arguments) -> Tensors:
        face = torch.empty_like(a.points[..., 0], dtype=torch.int64)
        state = torch.empty_like(face, dtype=torch.uint8)
        for sets, corners, weighting in sets_by_mesh(a, a.points, a.sign):
            face[sets], state[sets] = choose(a.points[sets], corners, weighting, a.sign, a.inside, a.outside)
        return face, state


class _MeshSDF(_NearestFaceOp):
    name = "mesh_sdf"

    def second_backward(
        self, a: _Arguments, results: Tensors, gradients: Tensors, directions: Tensors, needs: Sequence[bool]
    ) -> Tensors:
        (_, face, state), (upstream,), (needs_points, needs_vertices, needs_upstream) = (
            results,
            gradients,
            needs,
        )
        by_points = self.new_gradient("points", a.points) if needs_points else None
        by_upstream = new_tensor(upstream, upstream.shape, upstream.dtype) if needs_upstream else None
        chosen = ChosenFaces(a, face, needs_vertices)
        given = contiguous(a.points, a.index, state, upstream, *directions)
        native.run_native("mesh_sdf_second_backward", *chosen.inputs, *given, by_points, by_upstream)
        return by_points, chosen.vertex_gradient(), by_upstream


class _MeshClosest(_NearestFaceOp):
    name = "mesh_closest"
    outputs = ("distance", "barycentric", "point", "gradient")


class _PreparedSDF(_MeshSDF):
    name = "mesh_sdf_prepared"
    synchronises = False


class _PreparedClosest(_MeshClosest):
    name = "mesh_closest_prepared"
    synchronises = False


_bare_distance, _bare_closest = _MeshSDF(), _MeshClosest()
_prepared_distance, _prepared_closest = _PreparedSDF(), _PreparedClosest()


def find_distance(query: PointQuery, sign: str, inside: float, outside: float) -> Tensor:
    op = _bare_distance if query.tree is None else _prepared_distance
    needs_face = may_be_differentiated(query.points) or may_be_differentiated(query.vertices)
    distance, _, _ = op(*query, sign, inside, outside, needs_face)
    return distance


def find_closest(query: PointQuery, sign: str, inside: float, outside: float) -> Closest:
    op, needs_face = _bare_closest if query.tree is None else _prepared_closest, True
    distance, barycentric, point, gradient, face, _ = op(*query, sign, inside, outside, needs_face)
    return Closest(distance, face, barycentric, point, gradient)


def mesh_sdf(
    points: Tensor,
    vertices: Tensor,
    faces: Any,
    *,
    signed: bool = True,
    sign: str = "solid",
    max_distance: MaxDistance = None,
) -> Tensor:
    """The distance from each point p to the mesh, min ‖p − x‖ over its points x, negated inside.

    This builds a tree on every call. For more than one call, build a `MeshSDF`.

    Args:
        points: (..., P, 3).
        vertices: (..., V, 3). The two batch shapes broadcast.
        faces: (F, 3) indices, or a Topology.
        signed: False skips the sign.
        sign: "solid" is negative within what the mesh encloses, however its faces are wound or repeated.
            "normal" is negative behind the nearest surface, as a floor or a room needs.
        max_distance: a number or (inside, outside). Larger distances are clamped, and have no gradient.

    Returns:
        (..., P), in at least float32.

    >>> vertices, faces = geomops.icosphere(4)
    >>> geomops.mesh_sdf(torch.tensor([[0.0, 0, 0], [3, 0, 0]]), vertices, faces).round(decimals=2)
    tensor([-1.,  2.])
    """
    options = query_options(signed, sign, max_distance)
    return find_distance(unprepared_query(points, vertices, faces), *options)


def closest_points(
    points: Tensor,
    vertices: Tensor,
    faces: Any,
    *,
    signed: bool = True,
    sign: str = "solid",
    max_distance: MaxDistance = None,
) -> Closest:
    """The nearest place on the mesh to each point: `mesh_sdf` with its face, weights, point and gradient.

    `points`, `vertices`, `faces`, `signed`, `sign` and `max_distance` are as in `mesh_sdf`. The result is a
    `Closest`, whose floating fields are all differentiable.

    >>> triangle = torch.tensor([[0.0, 0, 0], [4, 0, 0], [0, 4, 0]])
    >>> closest = geomops.closest_points(torch.tensor([[1.0, 2, 3]]), triangle, [[0, 1, 2]])
    >>> closest.point, closest.barycentric
    (tensor([[1., 2., 0.]]), tensor([[0.2500, 0.2500, 0.5000]]))
    """
    options = query_options(signed, sign, max_distance)
    return find_closest(unprepared_query(points, vertices, faces), *options)
