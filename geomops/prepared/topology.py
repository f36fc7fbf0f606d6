"""The connectivity of a triangle mesh or graph."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.checks import as_tensor, check_floating, check_type
from geomops._runtime.dtypes import at_least_float32
from geomops._runtime.indices import as_indices

from .base import Constants, Prepared, builder
from .differences import Differences
from .mesh_tables import mesh_tables
from .sparse_matrix import Rows


def as_faces(faces: Any, num_vertices: int | None) -> tuple[Tensor, int]:
    faces = faces.faces if isinstance(faces, Topology) else as_tensor(faces)
    if faces.dim() == 2 and faces.shape[1] > 3:
        raise ValueError(
            f"faces must be triangles (F, 3), got {tuple(faces.shape)}; split quads and polygons first"
        )
    return as_indices("faces", faces, num_vertices, "F", 3)


class Topology(Prepared):
    """Which vertices are neighbours, built once and used for any positions or features.

    Args:
        faces: (F, 3) integers.
        num_vertices: V. The default is the largest index plus one; give it if the last vertices are in no face.

    Attributes:
        faces: (F, 3) int64; empty when built from edges.
        edges: (E, 2) int64, distinct and sorted, with the lower index first.
        sizes: the vertex count of each packed mesh.

    Example:
        >>> geomops.Topology([[0, 1, 2], [2, 1, 3]])
        Topology(4 vertices, 5 edges, 2 faces)
    """

    faces: Tensor
    edges: Tensor
    num_vertices: int
    sizes: Sequence[int]

    # What the kernels read. An entry is one direction of an edge, and side 3f + k is opposite corner 3f + k.
    triangles: Tensor  # The faces in int32.
    face_starts: Tensor  # The first face of each packed mesh, and then the total.
    neighbors: Rows
    vertex_entries: Rows
    entry_vertices: Rows
    entry_sides: Rows
    side_entries: Rows
    vertex_corners: Rows
    vertex_faces: Rows
    face_vertices: Rows
    inverse_degrees: Constants
    edge_vectors: Differences
    hinges: Differences
    # When packed: each vertex's mesh, and its weight in a mean over vertices and then over meshes.
    vertex_meshes: Tensor | None
    vertex_weights: Constants | None

    def __init__(self, faces: Any, num_vertices: int | None = None) -> None:
        cells, count = as_faces(faces, num_vertices)
        self._fill(cells, [count])

    @classmethod
    def from_edges(cls, edges: Any, num_vertices: int | None = None) -> "Topology":
        """The topology of a graph, from (E, 2) undirected edges. Repeats and loops are ignored."""
        cells, count = as_indices("edges", edges, num_vertices, "E", 2)
        return cls._build(cells, [count])

    @classmethod
    def pack(cls, topologies: Iterable["Topology"]) -> "Topology":
        """Several meshes as one, for vertices concatenated along V. Losses are then averaged per mesh."""
        parts = list(topologies)
        if not parts:
            raise ValueError("topologies must hold at least one Topology")
        for part in parts:
            check_type("each of topologies", part, Topology)
            if part.device != parts[0].device:
                raise ValueError(f"topologies must be on one device, got {parts[0].device} and {part.device}")
        graphs = [part._is_graph() for part in parts]
        offsets = itertools.accumulate((part.num_vertices for part in parts), initial=0)
        cells = [
            (part.edges if any(graphs) else part.faces) + n for part, n in zip(parts, offsets, strict=False)
        ]
        return cls._build(torch.cat(cells), [size for part in parts for size in part.sizes])

    @classmethod
    def _build(cls, cells: Tensor, sizes: Sequence[int]) -> "Topology":
        topology = object.__new__(cls)
        topology._rebuild(cells=cells, sizes=sizes)
        return topology

    def _is_graph(self) -> bool:
        return self.faces.shape[0] == 0 and self.edges.shape[0] > 0

    def _sources(self) -> dict[str, Any]:
        return {"cells": self.edges if self._is_graph() else self.faces, "sizes": list(self.sizes)}

    def _rebuild(self, cells: Tensor, sizes: Sequence[int]) -> None:
        checked, _ = as_indices("faces", cells, sum(sizes), "F", "3")
        self._fill(checked, sizes)

    @builder
    def _fill(self, cells: Tensor, sizes: Sequence[int]) -> None:
        """`cells` are checked int32 faces or edges, which nothing else holds."""
        # A later backward could not keep a tensor that was made in inference mode.
        own = cells.to("cpu", copy=cells.is_inference())
        self._set(num_vertices=sum(sizes), sizes=list(sizes), **mesh_tables(own, sizes))
        self._settle_on(cells.device)

    def __repr__(self) -> str:
        return f"Topology({self.num_vertices} vertices, {len(self.edges)} edges, {len(self.faces)} faces)"


def as_topology(topology: Any, vertices: Any = None) -> Topology:
    """A Topology as it is, or one built from bare faces for the count of these (..., V, C) vertices."""
    if isinstance(topology, Topology):
        return topology
    has_count = isinstance(vertices, Tensor) and vertices.dim() > 1
    return Topology(topology, vertices.shape[-2] if has_count else None)


def check_on_topology(name: str, x: Tensor, topology: Topology, channels: int | None = None) -> None:
    """x must be (..., V, channels) for the topology's V."""
    check_floating(name, x)
    shape = x.shape
    if len(shape) < 2 or (channels is not None and shape[-1] != channels):
        raise ValueError(f"{name} must have shape (..., V, {channels or 'C'}), got {tuple(shape)}")
    if shape[-2] != topology.num_vertices:
        count = topology.num_vertices
        hint = (
            "faces count from 0"
            if shape[-2] < count
            else "give Topology num_vertices if the last are in no face"
        )
        raise ValueError(
            f"{name} has {shape[-2]} vertices in shape {tuple(shape)}, but the topology has {count}, "
            f"with indices up to {count - 1} ({hint})"
        )


def as_vertices(name: str, vertices: Tensor, topology: Topology) -> Tensor:
    """Positions that are checked to be (..., V, 3) for the topology, in at least float32."""
    check_on_topology(name, vertices, topology, 3)
    return at_least_float32(vertices)


def check_has_faces(purpose: str, topology: Topology) -> None:
    if topology._is_graph():
        raise ValueError(f"{purpose} needs faces, but this topology was built from edges")
