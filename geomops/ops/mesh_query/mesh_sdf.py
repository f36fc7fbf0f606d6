"""Signed distance to a triangle mesh, and the closest point on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact, check_option
from geomops._runtime.indices import INDEX_LIMIT
from geomops._runtime.layout import contiguous, new_tensor
from geomops._runtime.op import Op, Spec, Tensors
from geomops._runtime.torch_private import may_be_differentiated
from geomops.common.mesh_query import SIGNS, Closest, MaxDistance, distance_limits, query_options
from geomops.reference.mesh_query.mesh_sdf import choose, formula

from . import common as common

# Fewer queries, in all or in each set, do not repay a sort on the GPU.
_SORTED_FROM, _SORTED_SETS_FROM = 2**16, 2**11
_MOST_CELL_NUMBERS = 129**3  # The finest sort has 128³ cells, and a little more to keep.


class _Arguments(NamedTuple):
    points: Tensor
    index: Tensor | None  # type: ignore[assignment]
    vertices: Tensor
    faces: Tensor
    tree: Tensor | None
    sizes: list[int]
    geometry: Tensor | None
    sign: str
    inside: float
    outside: float
    settles: bool  # Look for the nearest face itself, not only for the distance to it.


def _room_to_sort(a: _Arguments) -> Tensor | None:
    """The GPU searches faster for neighbours together. Its sort has no fixed order, which could break ties."""
    count = a.points.numel() // 3
    if count < _SORTED_FROM or not a.points.is_cuda or torch.are_deterministic_algorithms_enabled():
        return None
    sets = common.set_count(a)
    if not _SORTED_SETS_FROM <= count // sets <= INDEX_LIMIT:
        return None
    # One number for each query, and up to four cells.
    return new_tensor(a.points, (count + min(4 * count, sets * _MOST_CELL_NUMBERS),), torch.int32)


class _MeshSDF(Op[_Arguments]):
    name = "mesh_sdf"
    Arguments = _Arguments
    outputs: Sequence[str] = ("distance",)
    intermediates = ("face", "state")
    differentiable = ("points", "vertices")
    batched = ("points", "index")
    forward_only = ("geometry",)
    synchronises = True

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        common.check_queries(a, may_build=self.synchronises)
        check_option("sign", a.sign, SIGNS)
        distance_limits((a.inside, a.outside), signed=True)
        shape, dtype = a.points.shape, a.points.dtype
        triples = [(shape, dtype)] * (len(self.outputs) - 1)
        return (shape[:-1], dtype), *triples, (shape[:-1], torch.int64), (shape[:-1], torch.uint8)

    def _padded(self, tensors: Tensors) -> Tensors:
        return [*tensors, *[None] * (4 - len(self.outputs))]

    def forward(self, a: _Arguments, results: Tensors) -> None:
        if a.vertices.shape[0] == 0:
            return
        mesh, queries = common.mesh_inputs(a), contiguous(a.points, a.index)
        options = SIGNS.index(a.sign), a.inside, a.outside, a.settles
        outputs = *self._padded(results[:-2]), *results[-2:]
        native.run_native("mesh_sdf", *mesh, *options, *queries, _room_to_sort(a), *outputs)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        face, state = results[-2:]
        by_points = self.new_gradient("points", a.points) if needs[0] else None
        chosen = common.ChosenFaces(a, face, needs_vertices=needs[1])
        given = contiguous(a.points, a.index, state, *self._padded(gradients))
        native.run_native("mesh_sdf_backward", *chosen.inputs, *given, by_points)
        return by_points, chosen.vertex_gradient()

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        face, state = intermediates
        return formula(a.points, common.corners_of(a, face), state, a.inside, a.outside)[: len(self.outputs)]

    def reference_intermediates(self, a: _Arguments) -> Tensors:
        face = torch.empty_like(a.points[..., 0], dtype=torch.int64)
        state = torch.empty_like(face, dtype=torch.uint8)
        for sets, corners, weighting in common.sets_by_mesh(a):
            face[sets], state[sets] = choose(a.points[sets], corners, weighting, a.sign, a.inside, a.outside)
        return face, state


class _MeshClosest(_MeshSDF):
    name = "mesh_closest"
    outputs = ("distance", "barycentric", "point", "gradient")


class _PreparedSDF(_MeshSDF):
    name = "mesh_sdf_prepared"
    synchronises = False


class _PreparedClosest(_MeshClosest):
    name = "mesh_closest_prepared"
    synchronises = False


class _LatticeArguments(NamedTuple):
    x: Tensor
    y: Tensor
    z: Tensor
    vertices: Tensor
    faces: Tensor
    tree: Tensor | None
    sizes: list[int]
    geometry: Tensor | None
    sign: str
    inside: float
    outside: float


class _MeshSDFLattice(Op[_LatticeArguments]):
    """Every tree at the nodes x × y × z. It stores nothing per node, and so has no derivative."""

    name = "mesh_sdf_lattice"
    Arguments = _LatticeArguments

    def describe(self, a: _LatticeArguments) -> Sequence[Spec]:
        common.check_mesh(a, may_build=False)
        check_option("sign", a.sign, SIGNS)
        distance_limits((a.inside, a.outside), signed=True)
        for name, axis in zip("xyz", a[:3], strict=True):
            check_exact(name, axis, a.vertices.dtype, "N")
        trees = a.vertices.shape[0] * common.mesh_count(a)
        return (((trees, a.x.shape[0], a.y.shape[0], a.z.shape[0]), a.vertices.dtype),)

    def forward(self, a: _LatticeArguments, results: Tensors) -> None:
        if len(a.vertices) > 0:
            mesh = common.mesh_inputs(a)
            native.run_native(
                "mesh_sdf_lattice",
                *mesh,
                SIGNS.index(a.sign),
                a.inside,
                a.outside,
                *contiguous(*a[:3]),
                *results,
            )


_bare_distance, _bare_closest = _MeshSDF(), _MeshClosest()
_prepared_distance, _prepared_closest, lattice_op = _PreparedSDF(), _PreparedClosest(), _MeshSDFLattice()


def find_distance(*arguments: Any) -> Tensor:
    points, _, vertices, _, tree = arguments[:5]
    op = _bare_distance if tree is None else _prepared_distance
    return op(*arguments, may_be_differentiated(points) or may_be_differentiated(vertices))[0]


def find_closest(*arguments: Any) -> Closest:
    _, _, _, _, tree = arguments[:5]
    op = _bare_closest if tree is None else _prepared_closest
    distance, barycentric, point, gradient, face, _ = op(*arguments, True)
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
    """The distance from each point to the mesh, negative inside.

    This builds a tree on every call. For more than one call, build a `MeshSDF`.

    Args:
        points: (..., P, 3).
        vertices: (..., V, 3). The two batch shapes broadcast.
        faces: (F, 3).
        signed: False skips the sign.
        sign: "solid" is negative within what the mesh encloses, however its faces are wound or repeated.
            "normal" is negative behind the nearest surface, as a floor or a room needs.
        max_distance: a number or (inside, outside). Larger distances are clamped, and have no gradient.

    Returns:
        (..., P), in at least float32.
    """
    options = query_options(signed, sign, max_distance)
    return find_distance(*common.unprepared_arguments(points, vertices, faces), *options)


def closest_points(
    points: Tensor,
    vertices: Tensor,
    faces: Any,
    *,
    signed: bool = True,
    sign: str = "solid",
    max_distance: MaxDistance = None,
) -> Closest:
    """`mesh_sdf` with the face, barycentric weights, closest point and unit gradient of each query."""
    options = query_options(signed, sign, max_distance)
    return find_closest(*common.unprepared_arguments(points, vertices, faces), *options)
