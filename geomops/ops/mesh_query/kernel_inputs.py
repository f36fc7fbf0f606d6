"""What the mesh query kernels take: the tree, room for its refit, and room for the gradients of vertices."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.dtypes import as_dtype
from geomops._runtime.layout import contiguous, new_tensor
from geomops.prepared.triangle_tree import TriangleTree

from .arguments import Meshes, mesh_count


class Structure(NamedTuple):
    """The first arguments of every kernel that walks a tree."""

    vertices: Tensor
    faces: Tensor
    tree: Tensor
    sizes: list[int]


def built_structure(vertices: Tensor, faces: Tensor, sign: str = "none") -> Structure:
    """With a new tree, built on the first item of the vertices."""
    built = TriangleTree([(vertices[0], faces)], "winding" if sign == "none" else sign)
    return Structure(vertices.contiguous(), built.faces, built.data, built.sizes)


def structure_of(a: Meshes, sign: str = "none") -> Structure:
    if a.tree is None:
        return built_structure(a.vertices, a.faces, sign)
    faces = as_dtype(a.faces, torch.int32).contiguous()
    return Structure(a.vertices.contiguous(), faces, a.tree.contiguous(), a.sizes)


def _new_geometry(structure: Structure) -> Tensor:
    vertices = structure.vertices
    items, count, _ = vertices.shape
    row = native.run_cpu("mesh_geometry_bytes", structure.sizes, count, vertices.dtype == torch.float64)
    return new_tensor(vertices, (items, row), torch.uint8)


def fit_geometry(structure: Structure) -> Tensor:
    """What a query takes as `geometry`."""
    geometry = _new_geometry(structure)
    native.run_native("mesh_refit", *structure, geometry, None)
    return geometry


def is_captured(geometry: Tensor) -> bool:
    """Whether a CUDA graph reads this geometry, which must then stay allocated."""
    return hasattr(geometry, "_is_captured")


def mesh_inputs(a: Meshes, sign: str = "none") -> tuple[Any, ...]:
    """What every query kernel starts with: the structure, room for a refit, and the cache if it can serve."""
    structure = structure_of(a, sign)
    fitted = _new_geometry(structure)
    cached: Any = a.geometry
    if cached is None or cached.shape != fitted.shape or not cached.is_contiguous():
        return *structure, fitted, None
    if cached.is_cuda and torch.cuda.is_current_stream_capturing():
        cached._is_captured = True
    return *structure, fitted, cached


class ChosenFaces:
    """For a backward kernel: the face that each query ended on, and where its corners' gradients go."""

    def __init__(self, a: Meshes, face: Tensor, needs_vertices: bool) -> None:
        self._vertices = a.vertices
        self._total = self._terms = self._rows = None
        if needs_vertices and face.is_cuda and not torch.are_deterministic_algorithms_enabled():
            self._total = a.vertices.new_zeros(a.vertices.shape)
        elif needs_vertices:
            self._terms = new_tensor(face, (face.numel(), 3, 3), a.vertices.dtype)
            self._rows = new_tensor(face, (face.numel(), 3), torch.int64)
        mesh = contiguous(a.vertices, as_dtype(a.faces, torch.int32), a.tree)
        self.inputs = *mesh, mesh_count(a), face.contiguous(), self._total, self._terms, self._rows

    def vertex_gradient(self) -> Tensor | None:
        if self._terms is None or self._rows is None:
            return self._total
        return scatter_triples(self._terms, self._rows, self._vertices)


def scatter_triples(values: Tensor, rows: Tensor, like: Tensor) -> Tensor:
    """Sums (..., 3) values into rows of a tensor shaped as `like`, repeatably in deterministic mode."""
    total = like.new_empty(like.shape)
    if values.is_cuda:
        total.view(-1, 3).zero_().index_add_(0, rows.view(-1), values.view(-1, 3))
    else:
        native.run_cpu("scatter_triples", values, rows, total)
    return total
