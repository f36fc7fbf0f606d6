"""Merges the vertices of a mesh that coincide."""

import math
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.checks import as_tensor, check_finite_vertices, check_floating, check_shape
from geomops._runtime.indices import as_count
from geomops._runtime.native import run_cpu
from geomops.common.surface import Welded
from geomops.prepared.base import builder
from geomops.prepared.topology import as_faces


@builder
def _merge(vertices: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """The new number of each vertex, and the old numbers of those that are kept."""
    points = vertices.detach().cpu().double().contiguous()
    check_finite_vertices(points)
    index, kept = (torch.empty(len(points), dtype=torch.int64) for _ in range(2))
    count = run_cpu("weld_vertices", points, tolerance, index, kept)
    return index.to(vertices.device), kept[:count].to(vertices.device)


def weld(vertices: Any, faces: Any, *, tolerance: float = 0) -> Welded:
    """Merge each of (V, 3) vertices into the first kept vertex within `tolerance` of it, or else keep it.

    So first occurrences stay in order, no vertex moves further than `tolerance`, and those kept are further
    apart than that. `faces` are (F, 3) or a Topology, and become `index[faces]`: none is dropped, even if its
    corners merge. Results are on the vertices' device, and gradients reach the kept vertices. The search runs
    on the CPU, so it synchronises a GPU.

    Example:
        >>> soup = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 1, 0], [1, 0, 0], [1, 1, 0]])
        >>> geomops.weld(soup, [[0, 1, 2], [3, 4, 5]]).faces
        tensor([[0, 1, 2],
                [2, 1, 3]])
    """
    vertices = as_tensor(vertices)
    check_floating("vertices", vertices)
    check_shape("vertices", vertices, "V", 3)
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be finite and not negative, got {tolerance}")
    count = as_count("the vertex count", len(vertices))
    faces, _ = as_faces(faces, count)
    index, kept = _merge(vertices, float(tolerance))
    return Welded(vertices=vertices[kept], faces=index[faces.to(index.device)], index=index)
