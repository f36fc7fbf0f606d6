"""Signed distance to a triangle mesh, and the closest point on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import native
from .._runtime.checks import as_dtype, check_exact
from .._runtime.layout import contiguous
from .._runtime.op import Op, Spec, Tensors
from .._runtime.torch_private import may_be_differentiated
from ..reference.mesh_sdf import Closest, MaxDistance, choose, distance_limits, formula
from . import mesh_common as common

_SORTED_FROM = 2**14  # Fewer queries do not repay a sort on the GPU.


class _Arguments(NamedTuple):
    points: Tensor
    index: Tensor | None  # type: ignore[assignment]
    vertices: Tensor
    faces: Tensor
    tree: Tensor | None
    sizes: list[int]
    geometry: Tensor | None
    signed: bool
    inside: float
    outside: float
    settles: bool  # Look for the nearest face itself, not only for the distance to it.


def _coherent_order(points: Tensor, index: Tensor | None) -> Tensor | None:
    if not native.on_gpu(points) or points.numel() < 3 * _SORTED_FROM:
        return None
    keys = points.new_empty(points.numel() // 3, dtype=torch.int64)
    sample = points.view(-1, 3)[:: len(keys) // 1024].nan_to_num(0, 0, 0)
    native.run_cuda("morton_keys", points, index, torch.stack(sample.aminmax(dim=0)), keys)
    return keys.argsort()


class _MeshSDF(Op[_Arguments]):
    name = "mesh_sdf"
    Arguments = _Arguments
    outputs: Sequence[str] = ("distance",)
    notes = ("face", "state")
    differentiable = ("points", "vertices")
    batched = ("points", "index")
    forward_only = ("geometry",)

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        common.check_queries(a)
        distance_limits((a.inside, a.outside), signed=True)
        shape, dtype = a.points.shape, a.points.dtype
        triples = [(shape, dtype)] * (len(self.outputs) - 1)
        return (shape[:-1], dtype), *triples, (shape[:-1], torch.int64), (shape[:-1], torch.uint8)

    def _padded(self, tensors: Tensors) -> Tensors:
        return [*tensors, *[None] * (4 - len(self.outputs))]

    def forward(self, a: _Arguments, results: Tensors) -> None:
        if a.vertices.shape[0] == 0:
            return
        mesh, queries = common.refit(common.structure_of(a), a.geometry), contiguous(a.points, a.index)
        outputs = *self._padded(results[:-2]), *results[-2:]
        native.run_native("mesh_sdf", *mesh, *a[7:], *queries, _coherent_order(*queries), *outputs)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        by_points = self.new_gradient("points", a.points) if needs[0] else None
        by_corners = a.points.new_empty((*a.points.shape, 3)) if needs[1] else None
        rows = a.points.new_empty(a.points.shape, dtype=torch.int64) if needs[1] else None
        given = contiguous(a.points, a.index, *results[-2:], *self._padded(gradients))
        mesh = *contiguous(a.vertices, as_dtype(a.faces, torch.int32)), common.mesh_count(a)
        native.run_native("mesh_sdf_backward", *mesh, *given, by_points, by_corners, rows)
        if by_corners is None or rows is None:
            return by_points, None
        return by_points, common.scatter_triples(by_corners, rows, a.vertices)

    def formula(self, a: _Arguments, notes: Tensors) -> Tensors:
        face, state = notes
        rows = (
            a.faces[face.clamp_min(0)] + (common.item_and_mesh(a)[0] * a.vertices.shape[1])[..., None, None]
        )
        return formula(a.points, a.vertices.flatten(0, 1)[rows], state, a.inside, a.outside)[
            : len(self.outputs)
        ]

    def reference_notes(self, a: _Arguments) -> Tensors:
        item, mesh = (x.expand(a.points.shape[:-2]) for x in common.item_and_mesh(a))
        orientation, face_meshes = common.orientations(a)
        face = torch.empty_like(a.points[..., 0], dtype=torch.int64)
        state = torch.empty_like(face, dtype=torch.uint8)
        for which in mesh.unique():
            sets, own = mesh == which, (face_meshes == which).nonzero()[:, 0]
            corners = a.vertices[item[sets]][:, a.faces[own]]
            found, state[sets] = choose(
                a.points[sets], corners, orientation[own], a.signed, a.inside, a.outside
            )
            face[sets] = torch.where(found < 0, -1, own[found])
        return face, state


class _MeshClosest(_MeshSDF):
    name = "mesh_closest"
    outputs = ("distance", "barycentric", "point", "gradient")


class _LatticeArguments(NamedTuple):
    x: Tensor
    y: Tensor
    z: Tensor
    vertices: Tensor
    faces: Tensor
    tree: Tensor | None
    sizes: list[int]
    geometry: Tensor | None
    signed: bool
    inside: float
    outside: float


class _MeshSDFLattice(Op[_LatticeArguments]):
    """Every tree at the nodes x × y × z. It stores nothing per node, and so has no derivative."""

    name = "mesh_sdf_lattice"
    Arguments = _LatticeArguments

    def describe(self, a: _LatticeArguments) -> Sequence[Spec]:
        common.check_mesh(a)
        distance_limits((a.inside, a.outside), signed=True)
        for name, axis in zip("xyz", a[:3], strict=True):
            check_exact(name, axis, a.vertices.dtype, "N")
        trees = a.vertices.shape[0] * common.mesh_count(a)
        return (((trees, a.x.shape[0], a.y.shape[0], a.z.shape[0]), a.vertices.dtype),)

    def forward(self, a: _LatticeArguments, results: Tensors) -> None:
        if len(a.vertices) > 0:
            mesh = common.refit(common.structure_of(a), a.geometry)
            native.run_native(
                "mesh_sdf_lattice", *mesh, a.signed, a.inside, a.outside, *contiguous(*a[:3]), *results
            )


_distance_op, _closest_op, lattice_op = _MeshSDF(), _MeshClosest(), _MeshSDFLattice()


def find_distance(*arguments: Any) -> Tensor:
    points, _, vertices = arguments[:3]
    return _distance_op(*arguments, may_be_differentiated(points) or may_be_differentiated(vertices))[0]


def find_closest(*arguments: Any) -> Closest:
    distance, barycentric, point, gradient, face, _ = _closest_op(*arguments, True)
    return Closest(distance, face, barycentric, point, gradient)


def mesh_sdf(
    points: Tensor, vertices: Tensor, faces: Any, *, signed: bool = True, max_distance: MaxDistance = None
) -> Tensor:
    """The distance from each point to the mesh, negative where the winding number exceeds ½ in size.

    This builds a tree on every call. For more than one call, build a `MeshSDF`.

    Args:
        points: (..., P, 3).
        vertices: (..., V, 3). The two batch shapes broadcast.
        faces: (F, 3).
        max_distance: a number or (inside, outside). Larger distances are clamped, and have no gradient.

    Returns:
        (..., P), in at least float32.
    """
    limits = distance_limits(max_distance, signed)
    return find_distance(*common.unprepared_arguments(points, vertices, faces), bool(signed), *limits)


def closest_points(
    points: Tensor, vertices: Tensor, faces: Any, *, signed: bool = True, max_distance: MaxDistance = None
) -> Closest:
    """`mesh_sdf` with the face, barycentric weights, closest point and unit gradient of each query."""
    limits = distance_limits(max_distance, signed)
    return find_closest(*common.unprepared_arguments(points, vertices, faces), bool(signed), *limits)
