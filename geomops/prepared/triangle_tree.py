"""The structure of the tree that mesh queries walk. csrc/mesh_sdf/tree.h gives its layout."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import INDEX_LIMIT, check_finite_vertices
from .._runtime.native import run_cpu
from .base import Prepared, builder
from .sparse_matrix import new_indices
from .topology import as_faces

LEAF_SIZE = 16
MAX_FACES = 100_000_000
# The fields of a mesh's record, and the entries of `sizes`.
FACES, FIRST_FACE, FIRST_LEAF, FIRST_PAIR, OPEN_EDGES, RECORD = 0, 1, 2, 5, 7, 10
MESHES, LEAVES, MOST_OPEN_EDGES, SIZES = 0, 1, 6, 7


class TriangleTree(Prepared):
    """The trees of one or more meshes, whose vertices are concatenated."""

    faces: Tensor  # (F, 3) int32, indexing the concatenated vertices
    data: Tensor
    sizes: list[int]
    rest: Tensor  # (V, 3), the vertices that the tree was built and its faces were oriented on
    vertex_counts: list[int]
    face_counts: list[int]

    def __init__(self, meshes: Sequence[tuple[Tensor, Any]]) -> None:
        """Each mesh is (V, 3) vertices and its faces."""
        self._build(meshes)

    def _sources(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("rest", "faces", "vertex_counts", "face_counts")}

    def _rebuild(self, rest: Tensor, faces: Tensor, vertex_counts: list[int], face_counts: list[int]) -> None:
        offsets = itertools.accumulate(vertex_counts, initial=0)
        parts = zip(rest.split(vertex_counts), faces.split(face_counts), offsets, strict=False)
        self._build([(vertices, part - offset) for vertices, part, offset in parts])

    @builder
    def _build(self, meshes: Sequence[tuple[Tensor, Any]]) -> None:
        records, all_slots, all_pairs, all_rivals, all_faces = [], [], [], [], []
        vertex_total = depth = 0
        totals = [0] * 5  # Faces, leaves, nodes, blocks, pairs.
        for vertices, given in meshes:
            check_finite_vertices(vertices)
            faces = as_faces(given, len(vertices))[0].cpu()
            if len(faces) == 0:
                raise ValueError("faces is empty: a mesh needs at least one face to measure a distance to")
            if totals[0] + len(faces) > MAX_FACES or vertex_total + len(vertices) > INDEX_LIMIT:
                raise ValueError(
                    f"the meshes have over {MAX_FACES:,} faces or 2³¹ vertices, which is the limit"
                )
            record, slots = new_indices(RECORD), new_indices(-(-len(faces) // LEAF_SIZE) * LEAF_SIZE)
            pairs, counts = new_indices(18 * len(faces)), torch.empty(5, dtype=torch.int64)
            all_rivals.append(new_indices(6 * len(faces)))
            run_cpu(
                "build_triangle_tree",
                vertices.detach().cpu().double().contiguous(),
                faces,
                record,
                slots,
                pairs,
                all_rivals[-1],
                counts,
            )
            *added, own_depth = len(faces), *counts.tolist()
            record[FIRST_FACE : FIRST_PAIR + 1] = torch.tensor(totals)
            records.append(record)
            all_slots.append(slots)
            all_pairs.append(pairs[: 2 * added[4]] + vertex_total)
            all_faces.append(faces.add_(vertex_total))
            vertex_total, depth = vertex_total + len(vertices), max(depth, own_depth)
            totals = [total + count for total, count in zip(totals, added, strict=True)]
        device = meshes[0][0].device
        self._set(
            faces=torch.cat(all_faces).to(device),
            data=torch.cat([*records, *all_slots, *all_pairs, *all_rivals]).to(device),
            sizes=[
                len(meshes),
                *totals[1:],
                depth,
                max(int(record[OPEN_EDGES]) for record in records),
            ],
            rest=torch.cat([vertices.detach() for vertices, _ in meshes]),
            vertex_counts=[len(vertices) for vertices, _ in meshes],
            face_counts=[len(faces) for faces in all_faces],
        )

    def is_closed(self, vertices: Tensor) -> bool:
        """Whether no mesh has a boundary at these (..., V, 3) vertices, which may have parted its seams."""
        records = mesh_records(self.data, self.sizes)
        pairs = self.data[records.numel() + self.sizes[LEAVES] * LEAF_SIZE :].view(-1, 2).to(vertices.device)
        for first, welded, unwelded, seams in records[:, FIRST_PAIR : FIRST_PAIR + 4].tolist():
            ends = vertices[..., pairs[first + welded + unwelded :][:seams], :]
            if welded if torch.equal(ends[..., 0, :], ends[..., 1, :]) else unwelded:
                return False
        return True


def mesh_records(data: Tensor, sizes: Sequence[int]) -> Tensor:
    return data[: sizes[MESHES] * RECORD].view(sizes[MESHES], RECORD)


def face_orientations(data: Tensor, sizes: Sequence[int], face_count: int) -> tuple[Tensor, Tensor]:
    """Each face's repaired orientation (1 or -1), and its mesh."""
    records = mesh_records(data, sizes)
    slots = data[records.numel() :][: sizes[LEAVES] * LEAF_SIZE]
    leaves = torch.arange(sizes[LEAVES] * LEAF_SIZE, device=data.device) // LEAF_SIZE
    mesh = torch.searchsorted(records[:, FIRST_LEAF].long(), leaves, right=True) - 1
    face = torch.where(slots < 0, ~slots, slots).long() + records[mesh, FIRST_FACE]
    empty = mesh.new_zeros(face_count)
    return empty.scatter(0, face, torch.where(slots < 0, -1, 1)), empty.scatter(0, face, mesh)
