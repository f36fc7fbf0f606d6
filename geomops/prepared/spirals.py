"""The fixed, ordered neighbourhoods of spiral convolution."""

from typing import Any

import torch
from torch import Tensor

from geomops._runtime.checks import (
    as_tensor,
    check_finite_vertices,
    check_floating,
    check_option,
    check_shape,
)
from geomops._runtime.indices import INDEX_LIMIT, as_count, as_indices
from geomops._runtime.native import run_cpu

from .base import Prepared, builder
from .point_tree import PointTree, find_nearest
from .sparse_matrix import group_positions
from .topology import as_faces

MAX_SPAN = 4096
_NEIGHBORS_AT_ONCE = 2**20


@builder
def spiral_indices(vertices: Any, faces: Any, length: int, *, order: str, dilation: int = 1) -> Tensor:
    """Each vertex and the rings around it, as (V, length) int64 indices on the device of `vertices`.

    Args:
        vertices: (V, 3) positions, which decide which neighbour is the closest.
        faces: (F, 3) vertex indices, or a Topology.
        length: how many entries each spiral has, the vertex itself included.
        order: "nearest" winds counter-clockwise from the closest neighbour, and pads with -1.
            "spiralnet++" gives that project's indices, which its checkpoints need.
        dilation: take every dilation-th entry of a spiral that many times as long.

    >>> vertices = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 2, 0], [-3, 0, 0]])
    >>> geomops.spiral_indices(vertices, [[0, 1, 2], [0, 2, 3]], 5, order="nearest")[0]
    tensor([ 0,  1,  2,  3, -1])
    """
    vertices = as_tensor(vertices).detach()
    check_floating("vertices", vertices)
    check_shape("vertices", vertices, "V", 3)
    check_option("order", order, ("nearest", "spiralnet++"))
    length, dilation = as_count("length", length, 1), as_count("dilation", dilation, 1)
    if length * dilation > MAX_SPAN:
        raise ValueError(f"length × dilation must be at most {MAX_SPAN}, got {length} × {dilation}")
    check_finite_vertices(vertices)
    triangles = as_faces(faces, len(vertices))[0].cpu()
    indices = torch.empty((len(vertices), length), dtype=torch.int64)
    points = vertices.cpu().double().contiguous()
    run_cpu("spiral_indices", points, triangles, dilation, order == "spiralnet++", indices)
    _fill_from_space(indices, points, dilation)
    return indices.to(vertices.device)


def _fill_from_space(indices: Tensor, points: Tensor, dilation: int) -> None:
    """Fills each row whose rings ran out, which the kernel left empty, with the nearest vertices in space."""
    rows = (indices[:, 0] < 0).nonzero()[:, 0]
    if len(rows) == 0:
        return
    tree, k = PointTree(points), min((indices.shape[1] - 1) * dilation + 1, len(points))
    for some in rows.split(_NEIGHBORS_AT_ONCE // k):
        nearest = torch.empty((len(some), k), dtype=torch.int64)
        find_nearest(points[some], points, None, tree.tree, points.new_empty(nearest.shape), nearest)
        # A spiral starts with its own vertex, but the search puts coincident vertices of lower index first.
        past_own = (nearest == some[:, None]).cumsum(1)[:, :-1] > 0
        others = torch.where(past_own, nearest[:, 1:], nearest[:, :-1])
        spirals = torch.cat([some[:, None], others], 1)[:, ::dilation]
        indices[some, : spirals.shape[1]] = spirals


class Spirals(Prepared):
    """The vertices that each output of a spiral convolution reads, prepared once for both passes.

    Args:
        indices: (V_out, S) integers, as from `spiral_indices`. An index of -1 reads zeros.
        num_vertices: the input's vertex count. It defaults to V_out, or to the largest index plus one if
            that is more.

    >>> geomops.Spirals([[0, 1, 2], [4, 3, -1]])
    Spirals(2 rows of length 3 over 5 vertices)
    """

    indices: Tensor  # (V_out, S) int32
    num_vertices: int
    # The transpose, in compressed rows, lets the backward gather instead of scatter. The spirals that hold
    # vertex u in slot s are readers[starts[k]:starts[k + 1]], for k = s * V + u.
    starts: Tensor
    readers: Tensor
    owners: Tensor  # The u of each entry of readers, so that the CPU kernel needs no loop per vertex.

    def __init__(self, indices: Any, num_vertices: int | None = None) -> None:
        self._rebuild(indices=indices, num_vertices=num_vertices)

    def _sources(self) -> dict[str, Any]:
        return {"indices": self.indices, "num_vertices": self.num_vertices}

    @builder
    def _rebuild(self, indices: Any, num_vertices: int | None) -> None:
        indices, count = as_indices("indices", indices, num_vertices, "V", "length", lowest=-1)
        rows, length = indices.shape
        count = max(count, rows) if num_vertices is None else count
        if not 0 < max(count, 1) * length < INDEX_LIMIT:
            raise ValueError(
                f"indices needs a length of at least 1 and under 2³¹ slots, got {count} vertices × {length}"
            )
        host = indices.cpu()
        keys = torch.where(host < 0, -1, host + torch.arange(length, dtype=torch.int32) * count)
        starts, positions = group_positions(keys, count * length)
        inverse = {
            "starts": starts,
            "readers": positions // length,
            "owners": host.view(-1).index_select(0, positions),
        }
        self._set(
            indices=indices, num_vertices=count, **{name: x.to(indices.device) for name, x in inverse.items()}
        )

    @property
    def length(self) -> int:
        """S, the number of entries in each spiral."""
        return self.indices.shape[1]

    def __repr__(self) -> str:
        return f"Spirals({len(self.indices)} rows of length {self.length} over {self.num_vertices} vertices)"
