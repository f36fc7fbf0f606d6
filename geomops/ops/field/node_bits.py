"""A volume as two bits per node, and the kernels of marching cubes that work on them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.op import Spec
from geomops._runtime.untraced import run_on_constants
from geomops.common.marching_cubes import Crossings, LevelSet
from geomops.prepared.cube_cases import cube_cases

# The dtypes that the kernels read, in the order of with_stored_values in csrc/field/marching_cubes/volume.h.
STORED = (torch.float32, torch.float64, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64)
_NODES_PER_REQUEST = 2**17  # Each needs room for its 26 neighbours.


def bits_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The padded shape of the int64 words, as csrc/field/marching_cubes/node_bits.h lays them out."""
    x, y, z = shape
    return x + 2, y + 2, -(-z // 64) + 1, 2


def crossing_specs(vertex_count: Any, face_count: Any) -> Sequence[Spec]:
    return ((vertex_count, 4), torch.int32), ((vertex_count, 2), torch.int64), ((face_count, 3), torch.int64)


def _stored(values: Tensor) -> tuple[Tensor, int]:
    return values.view(torch.uint8), STORED.index(values.dtype)


class NodeBits:
    """Whether each node is inside, and whether that is known. At first no node is known."""

    def __init__(self, shape: Sequence[int], level_set: LevelSet, like: Tensor) -> None:
        self.shape, self.level_set = tuple(shape), level_set
        self.bits = like.new_zeros(bits_shape(shape), dtype=torch.int64)

    def run(self, kernel: str, *arguments: Any) -> None:
        run_on_constants(kernel, self.bits, self.shape, *arguments)

    def classify(self, values: Tensor) -> None:
        """Sets every node, from contiguous values of a dtype in STORED."""
        self.run("classify_nodes", *_stored(values), self.level_set.level, self.level_set.above)

    def follow(self, nodes: Tensor, sides: Tensor) -> Tensor:
        """Sets these nodes, and returns those that the surface now needs, none of them twice.

        Nodes are indices in the flattened grid. `sides` is uint8: 0 for outside, 1 for inside and 2 for a NaN.
        """
        self.run("record_nodes", nodes, sides)
        room = nodes.new_empty(26 * min(len(nodes), _NODES_PER_REQUEST))
        count, wanted = nodes.new_empty((), dtype=torch.int32), []
        for run in nodes.split(_NODES_PER_REQUEST):
            self.run("request_neighbours", run, self.level_set.close, room, count)
            wanted.append(room[: int(count)].clone())
        # A GPU lists them in any order, and a field may round differently at each place in its batch.
        return torch.cat(wanted).sort().values if nodes.is_cuda else torch.cat(wanted)

    def _count(self) -> tuple[tuple[Tensor, bool, Tensor], bool, int, int]:
        """The arguments that the writing kernels start with, whether a value was NaN, and the mesh's size."""
        cases, close, (x, y, z) = cube_cases(self.bits.device), self.level_set.close, self.shape
        # A GPU thread takes one word of a row, and a CPU thread all of them. Caps are counted apart.
        entries = x * y * (-(-z // 64) if self.bits.is_cuda else 1) * (1 + close)
        counts = self.bits.new_empty(1 + 2 * entries)
        self.run("count_surface", cases, close, counts)
        has_nan, with_vertices, with_faces = counts.cumsum_(0)[::entries].tolist()
        return (cases, close, counts), has_nan, with_vertices - has_nan, with_faces - with_vertices

    def crossings(self) -> Crossings:
        counted, has_nan, vertex_count, face_count = self._count()
        edges, ends, faces = (
            self.bits.new_empty(shape, dtype=dtype)
            for shape, dtype in crossing_specs(vertex_count, face_count)
        )
        self.run("emit_edges", *counted, faces, edges, ends)
        return Crossings(*_drop_unused(faces, edges, ends)) if has_nan else Crossings(edges, ends, faces)

    def mesh(self, values: Tensor, lower: Sequence[float], spacing: Sequence[float]) -> tuple[Tensor, ...]:
        """The vertices and faces, given the values that `classify` was."""
        counted, has_nan, vertex_count, face_count = self._count()
        vertices = self.bits.new_empty((vertex_count, 3), dtype=accumulation_dtype(values.dtype))
        faces = self.bits.new_empty((face_count, 3))
        self.run(
            "emit_mesh", *counted, faces, *_stored(values), lower, spacing, self.level_set.level, vertices
        )
        return _drop_unused(faces, vertices) if has_nan else (vertices, faces)


def _drop_unused(faces: Tensor, *per_vertex: Tensor) -> tuple[Tensor, ...]:
    """A vertex has no face if all cells around it have a NaN corner. Returns the others, and then the faces."""
    corners = faces.view(-1)
    used = faces.new_zeros(len(per_vertex[0]), dtype=torch.bool).index_fill_(0, corners, True)
    kept, renumbered = used.nonzero()[:, 0], used.cumsum(0) - 1
    return *(x.index_select(0, kept) for x in per_vertex), renumbered.index_select(0, corners).view(-1, 3)
