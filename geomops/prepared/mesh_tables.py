"""Builds the tables of a Topology on the CPU. csrc/sparse/cpu_topology.cpp defines entries, sides and hinges."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.layout import new_tensor
from geomops._runtime.native import run_cpu

from .base import Constants
from .differences import Differences
from .sparse_matrix import Rows, group_positions, new_array, new_indices, new_tiles, used_tiles

_VERTICES_PER_TASK = 1024
_Signed = tuple[Tensor, Tensor, Tensor]


def _new_signed(rows: int, entries: int) -> _Signed:
    """The starts, columns and signs of a matrix of ±1."""
    return new_indices(rows + 1), new_indices(entries), new_array(entries, torch.float32)


def _mean_weights(meshes: Tensor, num_meshes: int) -> Tensor:
    """Each element's weight in a mean within its mesh, and then over meshes."""
    return 1 / (meshes.bincount()[meshes].double() * num_meshes)


def mesh_tables(cells: Tensor, sizes: Sequence[int]) -> dict[str, Any]:
    """The fields of a Topology, from int32 faces (F, 3) or edges (E, 2), and each packed mesh's vertex count."""
    count, has_faces = sum(sizes), cells.shape[1] == 3
    faces = cells if has_faces else cells.new_empty((0, 3))
    num_faces, num_sides = faces.shape[0], faces.numel()
    corner_starts, corners = group_positions(cells, count)
    counts = new_tensor(cells, (count // _VERTICES_PER_TASK + 2, 5), torch.int32)
    run_cpu("count_mesh_tables", cells, corner_starts, corners, counts)
    num_entries, num_entry_sides, num_edges, num_hinges, num_hinge_faces = counts[-1].tolist()

    neighbors = starts, columns, entry_signs = _new_signed(count, num_entries)
    entry_vertices, inverse_degrees = new_indices(num_entries), new_array(count, torch.float64)
    edges = edge_starts, edge_ends, edge_signs = _new_signed(num_edges, num_entries)
    wide_edges = new_tensor(cells, (num_edges, 2), torch.int64)
    entry_sides = new_indices(num_entries + 1), new_indices(num_entry_sides)
    side_entries = new_indices(num_sides + 1), new_indices(num_entry_sides)
    hinges = hinge_starts, hinge_faces, hinge_signs = _new_signed(num_hinges, num_hinge_faces)
    face_hinges = face_hinge_starts, side_hinges, side_signs = _new_signed(num_faces, num_sides)
    run_cpu(
        "fill_mesh_tables",
        *(cells, corner_starts, corners, counts, *neighbors, entry_vertices, inverse_degrees),
        *(*edges, wide_edges, *entry_sides, *side_entries, *hinges, side_hinges),
    )

    if not has_faces:
        corner_starts, corners = torch.zeros_like(corner_starts), new_indices(0)
    face_starts = corner_starts[[0, *itertools.accumulate(sizes)]] // 3
    tiles, entry_edges = new_tiles(starts, columns), new_indices(num_entries)
    hinge_weights, face_weights, constant = (new_array(n, torch.float64) for n in (num_hinges, num_faces, 1))
    tile_size = run_cpu(
        "finish_mesh_tables",
        *(faces, face_starts, starts, columns, hinge_starts, hinge_faces),
        *(tiles, entry_edges, *face_hinges, hinge_weights, face_weights, constant),
    )
    wide_faces, corner_faces = new_tensor(cells, faces.shape, torch.int64), new_indices(num_sides)
    first_corners, counting = new_indices(num_faces + 1), new_indices(num_entries + 1)
    run_cpu("restate_faces", faces, corners, wide_faces, corner_faces, first_corners, counting)

    meshes = vertex_weights = edge_weights = None
    if len(sizes) > 1:
        meshes = torch.repeat_interleave(torch.tensor(sizes))
        vertex_weights = Constants(_mean_weights(meshes, len(sizes)))
        edge_weights = _mean_weights(meshes[wide_edges[:, 0]], len(sizes))
    return {
        "faces": wide_faces,
        "edges": wide_edges,
        "triangles": faces,
        "face_starts": face_starts,
        "neighbors": Rows(starts, columns, tiles=used_tiles(tiles, tile_size)),
        "vertex_entries": Rows(starts, counting[:-1]),
        "entry_vertices": Rows(counting, entry_vertices),
        "entry_sides": Rows(*entry_sides),
        "side_entries": Rows(*side_entries),
        "vertex_corners": Rows(corner_starts, corners),
        "vertex_faces": Rows(corner_starts, corner_faces),
        "face_vertices": Rows(first_corners, faces.flatten()),
        "inverse_degrees": Constants(inverse_degrees),
        "edge_vectors": Differences(
            Rows(edge_starts, edge_ends), edge_signs, Rows(starts, entry_edges), entry_signs, edge_weights
        ),
        "hinges": Differences(
            rows=Rows(hinge_starts, hinge_faces),
            signs=hinge_signs,
            columns=Rows(face_hinge_starts, side_hinges[:num_hinge_faces]),
            transposed_signs=side_signs[:num_hinge_faces],
            row_weights=hinge_weights,
            zero_costs=face_weights,
            constant=constant.item(),
        ),
        "vertex_meshes": meshes,
        "vertex_weights": vertex_weights,
    }
