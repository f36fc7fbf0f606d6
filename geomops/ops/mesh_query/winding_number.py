"""The generalised winding number of a triangle mesh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.prepared.triangle_tree import MOST_OPEN_EDGES
from geomops.reference.mesh_query.winding_number import formula

from . import common as common

_TASKS_WANTED = 2**16  # Points are split into runs until edges × runs can fill a GPU.


class _Arguments(NamedTuple):
    points: Tensor
    index: Tensor | None  # type: ignore[assignment]
    vertices: Tensor
    faces: Tensor
    tree: Tensor | None
    sizes: list[int]
    geometry: Tensor | None


class _WindingNumber(Op[_Arguments]):
    name = "winding_number"
    Arguments = _Arguments
    differentiable = ("points", "vertices")
    batched = ("points", "index")
    forward_only = ("geometry",)
    synchronises = True

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        common.check_queries(a, may_build=self.synchronises)
        return ((a.points.shape[:-1], a.points.dtype),)

    def forward(self, a: _Arguments, results: Tensors) -> None:
        if len(a.vertices) > 0:
            mesh = common.mesh_inputs(a)
            native.run_native("winding_numbers", *mesh, *contiguous(a.points, a.index), *results)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        by_points = self.new_gradient("points", a.points) if needs[0] else None
        if a.points.numel() == 0:
            return by_points, a.vertices.new_zeros(a.vertices.shape)
        structure = common.structure_of(a)
        sets, edges = common.set_count(a), structure[3][MOST_OPEN_EDGES]
        runs = max(min(_TASKS_WANTED // max(sets * edges, 1), a.points.numel() // (3 * 64 * sets)), 1)
        shape = (sets, runs, edges * needs[1], 2)
        ends = a.points.new_empty((*shape, 3)), a.points.new_empty(shape, dtype=torch.int64)
        native.run_native(
            "winding_numbers_backward",
            *structure,
            *contiguous(a.points, a.index, *gradients),
            by_points,
            *ends,
        )
        return by_points, common.scatter_triples(*ends, a.vertices) if needs[1] else None

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        (item, mesh), (orientation, face_meshes) = common.item_and_mesh(a), common.orientations(a)
        corners = a.vertices.flatten(0, 1)[a.faces + (item * a.vertices.shape[1])[..., None, None]]
        return (formula(a.points, corners, orientation * (face_meshes == mesh.unsqueeze(-1))),)


class _PreparedWindingNumber(_WindingNumber):
    name = "winding_number_prepared"
    synchronises = False


_bare_op, winding_op = _WindingNumber(), _PreparedWindingNumber()


def winding_number(points: Tensor, vertices: Tensor, faces: Any) -> Tensor:
    """The solid angle of the repaired mesh at each point, over 4π: 1 inside a closed mesh and 0 outside.

    Every face counts, also those that `sign="solid"` leaves out. The arguments are those of `mesh_sdf`.
    For more than one call, build a `MeshSDF`.
    """
    return _bare_op(*common.unprepared_arguments(points, vertices, faces))[0]
