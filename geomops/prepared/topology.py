"""The connectivity of a triangle mesh or graph."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.checks import as_tensor, check_floating, check_type
from geomops._runtime.dtypes import at_least_float32
from geomops._runtime.indices import as_indices
from geomops._runtime.native import run_cpu

from .base import Constants, Prepared, builder
from .differences import Differences, hinges
from .sparse_matrix import Rows, find_tiles, group_positions, new_array, new_indices


def as_faces(faces: Any, num_vertices: int | None) -> tuple[Tensor, int]:
    faces = faces.faces if isinstance(faces, Topology) else as_tensor(faces)
    if faces.dim() == 2 and faces.shape[1] > 3:
        raise ValueError(
            f"faces must be triangles (F, 3), got {tuple(faces.shape)}; split quads and polygons first"
        )
    return as_indices("faces", faces, num_vertices, "F", 3)


def _steps(last: int, step: int) -> Tensor:
    return torch.arange(0, last + 1, step, dtype=torch.int32)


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
        self._rebuild(cells=cells, sizes=[count])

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

    @builder
    def _rebuild(self, cells: Tensor, sizes: Sequence[int]) -> None:
        device = cells.device
        cells, count = as_indices("faces", cells.cpu(), sum(sizes), "F", "3")
        faces = cells if cells.shape[1] == 3 else cells.new_empty((0, 3))
        self._set(num_vertices=count, sizes=list(sizes), vertex_meshes=None, vertex_weights=None)
        if len(sizes) > 1:
            counts = torch.tensor(sizes)
            meshes = torch.repeat_interleave(counts)
            self._set(
                vertex_meshes=meshes, vertex_weights=Constants(1 / (counts[meshes].double() * len(sizes)))
            )
        self._find_neighbors(cells)
        self._number_edges()
        self._index_faces(faces)
        self._settle_on(device)

    def _find_neighbors(self, cells: Tensor) -> None:
        has_sides = cells.shape[1] == 3
        capacity = cells.numel() * (1 + has_sides)
        starts, columns, side_starts, sides = map(
            new_indices, (self.num_vertices + 1, capacity, capacity + 1, capacity)
        )
        entries = run_cpu("mesh_adjacency", cells, starts, columns, side_starts, sides)
        columns = columns[:entries].clone()
        self._set(
            neighbors=Rows(starts, columns, tiles=find_tiles(starts, columns, self.num_vertices)),
            entry_sides=Rows(side_starts[: entries + 1].clone(), sides[: int(side_starts[entries])]),
        )

    def _number_edges(self) -> None:
        starts, entries = self.neighbors.starts, self.neighbors.columns.numel()
        rows, entry_edges, ends = (new_indices(entries) for _ in range(3))
        entry_signs, end_signs = new_array(entries, torch.float32), new_array(entries, torch.float32)
        inverse_degrees, counting = new_array(self.num_vertices, torch.float64), _steps(entries, 1)
        run_cpu(
            "mesh_edges",
            starts,
            self.neighbors.columns,
            rows,
            entry_edges,
            entry_signs,
            ends,
            end_signs,
            inverse_degrees,
        )
        edge_weights = None
        if self.vertex_meshes is not None:
            meshes = self.vertex_meshes[ends[::2]]
            edge_weights = 1 / (meshes.bincount()[meshes].double() * len(self.sizes))
        self._set(
            edges=ends.view(-1, 2).long(),
            edge_vectors=Differences(
                Rows(_steps(entries, 2), ends),
                end_signs,
                Rows(starts, entry_edges),
                entry_signs,
                edge_weights,
            ),
            vertex_entries=Rows(starts, counting[:-1]),
            entry_vertices=Rows(counting, rows),
            inverse_degrees=Constants(inverse_degrees),
        )

    def _index_faces(self, faces: Tensor) -> None:
        sides, entry_signs = self.entry_sides, self.edge_vectors.transposed_signs
        side_entries = Rows(new_indices(faces.numel() + 1), new_indices(sides.columns.numel()))
        run_cpu(
            "mesh_side_entries",
            faces,
            sides.starts,
            sides.columns,
            entry_signs,
            side_entries.starts,
            side_entries.columns,
        )
        corner_starts, corners = group_positions(faces, self.num_vertices)
        face_starts = corner_starts[[0, *itertools.accumulate(self.sizes)]] // 3
        self._set(
            faces=faces.long(),
            triangles=faces,
            face_starts=face_starts,
            side_entries=side_entries,
            hinges=hinges(faces, face_starts, sides, entry_signs),
            vertex_corners=Rows(corner_starts, corners),
            vertex_faces=Rows(corner_starts, corners.div(3, rounding_mode="trunc")),
            face_vertices=Rows(_steps(faces.numel(), 3), faces.flatten()),
        )

    def __repr__(self) -> str:
        return f"Topology({self.num_vertices} vertices, {len(self.edges)} edges, {len(self.faces)} faces)"


def check_on_topology(name: str, x: Tensor, topology: Topology, channels: int | None = None) -> None:
    """x must be (..., V, channels) for the topology's V."""
    check_type("topology", topology, Topology)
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
