"""The structure of the tree that mesh queries walk. csrc/mesh_query/tree.h gives its layout."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime.checks import check_finite_vertices
from geomops._runtime.indices import INDEX_LIMIT
from geomops._runtime.native import run_cpu

from .base import Prepared, builder
from .sparse_matrix import new_indices
from .topology import as_faces

LEAF_SIZE = 16
LINKS = 7  # Numbers per face. The last is its weight.
MAX_FACES = 100_000_000
# The fields of a mesh's record, and the entries of `sizes`.
FIRST_FACE, FIRST_PAIR, IS_ONE_SIDED, RECORD = 1, 5, 10, 11
MESHES, LEAVES, MOST_OPEN_EDGES, SIZES = 0, 1, 6, 7
# What the faces' weights are for: the winding number alone, or one of the signs as well.
PURPOSES = ("winding", "solid", "normal")


class _Counts(NamedTuple):
    leaves: int
    nodes: int
    blocks: int
    pairs: int
    depth: int
    open_edges: int


class _OneTree(NamedTuple):
    """The sections of one mesh's data, with indices that count within it."""

    record: Tensor
    slots: Tensor
    pairs: Tensor
    links: Tensor
    counts: _Counts


def _build_one(vertices: Tensor, faces: Tensor, purpose: str) -> list[_OneTree]:
    """The tree for winding numbers, and then that for the purpose if it differs."""
    # A face gives at most nine pairs, and a slot.
    room = RECORD + LEAF_SIZE + (19 + LINKS) * len(faces)
    data, all_counts = (
        new_indices(2 * room).view(2, room),
        torch.empty(2, len(_Counts._fields), dtype=torch.int64),
    )
    points = vertices.detach().cpu().double().contiguous()
    rows = run_cpu("build_triangle_tree", points, faces, PURPOSES.index(purpose), data, all_counts)
    trees = []
    for row, counts in enumerate(map(_Counts._make, all_counts.tolist()[:rows])):
        lengths = [RECORD, counts.leaves * LEAF_SIZE, 2 * counts.pairs, LINKS * len(faces)]
        record, slots, pairs, links = data[row, : sum(lengths)].split(lengths)
        trees.append(_OneTree(record=record, slots=slots, pairs=pairs, links=links, counts=counts))
    return trees


def _join(trees: Sequence[_OneTree], vertex_counts: Sequence[int]) -> tuple[Tensor, list[int]]:
    """The data and sizes of a pack."""
    totals, pairs, first_vertex = [0] * 5, [], 0  # Faces, leaves, nodes, blocks, pairs.
    for tree, vertex_count in zip(trees, vertex_counts, strict=True):
        if first_vertex:
            tree.record[FIRST_FACE : FIRST_PAIR + 1] = torch.tensor(totals)
        pairs.append(tree.pairs + first_vertex if first_vertex else tree.pairs)
        added = len(tree.links) // LINKS, *tree.counts[:4]
        totals = [total + count for total, count in zip(totals, added, strict=True)]
        first_vertex += vertex_count
    data = torch.cat(
        [*(x.record for x in trees), *(x.slots for x in trees), *pairs, *(x.links for x in trees)]
    )
    depth, open_edges = max(x.counts.depth for x in trees), max(x.counts.open_edges for x in trees)
    return data, [len(trees), *totals[1:], depth, open_edges]


class TriangleTree(Prepared):
    """The trees of one or more meshes, whose vertices are concatenated."""

    faces: Tensor  # (F, 3) int32, indexing the concatenated vertices
    data: Tensor
    sizes: list[int]
    # The winding number counts every face, so a mesh whose sign does not has a second tree for it.
    winding_data: Tensor | None
    winding_sizes: list[int]
    rest: Tensor  # (V, 3), the vertices that the tree was built and its faces were oriented on
    vertex_counts: list[int]
    face_counts: list[int]
    mesh_counts: list[list[int]]  # Each mesh's _Counts
    purpose: str

    def __init__(self, meshes: Sequence[tuple[Tensor, Any]], purpose: str) -> None:
        """Each mesh is (V, 3) vertices and its faces."""
        self._build(meshes, purpose)

    def _sources(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("rest", "faces", "vertex_counts", "face_counts", "purpose")
        }

    def _rebuild(
        self,
        rest: Tensor,
        faces: Tensor,
        vertex_counts: list[int],
        face_counts: list[int],
        purpose: str = "solid",
    ) -> None:
        offsets = itertools.accumulate(vertex_counts, initial=0)
        parts = zip(rest.split(vertex_counts), faces.split(face_counts), offsets, strict=False)
        self._build([(vertices, part - offset) for vertices, part, offset in parts], purpose)

    @builder
    def _build(self, meshes: Sequence[tuple[Tensor, Any]], purpose: str) -> None:
        built, all_faces = [], []
        vertex_total = face_total = 0
        for vertices, given in meshes:
            check_finite_vertices(vertices)
            faces = as_faces(given, len(vertices))[0].cpu()
            if len(faces) == 0:
                raise ValueError("faces is empty: a mesh needs at least one face to measure a distance to")
            if face_total + len(faces) > MAX_FACES or vertex_total + len(vertices) > INDEX_LIMIT:
                raise ValueError(
                    f"the meshes have over {MAX_FACES:,} faces or 2³¹ vertices, which is the limit"
                )
            built.append(_build_one(vertices, faces, purpose))
            all_faces.append(faces.add_(vertex_total))
            vertex_total, face_total = vertex_total + len(vertices), face_total + len(faces)
        device, vertex_counts = meshes[0][0].device, [len(vertices) for vertices, _ in meshes]
        data, sizes = _join([trees[-1] for trees in built], vertex_counts)
        winding_data, winding_sizes = None, sizes
        if any(len(trees) > 1 for trees in built):
            winding_data, winding_sizes = _join([trees[0] for trees in built], vertex_counts)
        self._set(
            faces=torch.cat(all_faces).to(device),
            data=data.to(device),
            sizes=sizes,
            winding_data=None if winding_data is None else winding_data.to(device),
            winding_sizes=winding_sizes,
            rest=torch.cat([vertices.detach() for vertices, _ in meshes]),
            vertex_counts=vertex_counts,
            face_counts=[len(faces) for faces in all_faces],
            mesh_counts=[list(trees[-1].counts) for trees in built],
            purpose=purpose,
        )

    @builder
    def cut_out(self, mesh: int) -> tuple[slice, Tensor, Tensor, list[int]]:
        """One mesh of a pack on its own: where its vertices lie, and its faces, data and sizes."""

        def span(lengths: Sequence[int], unit: int = 1) -> slice:
            return slice(unit * sum(lengths[:mesh]), unit * sum(lengths[: mesh + 1]))

        counts = [_Counts._make(own) for own in self.mesh_counts]
        leaves, pairs = [x.leaves for x in counts], [x.pairs for x in counts]
        lengths = [RECORD * len(counts), LEAF_SIZE * sum(leaves), 2 * sum(pairs), LINKS * len(self.faces)]
        records, all_slots, all_pairs, all_links = self.data.split(lengths)
        vertices, record = span(self.vertex_counts), records.view(-1, RECORD)[mesh].clone()
        record[FIRST_FACE : FIRST_PAIR + 1].zero_()
        alone = _OneTree(
            record=record,
            slots=all_slots[span(leaves, LEAF_SIZE)],
            pairs=all_pairs[span(pairs, 2)] - vertices.start,
            links=all_links[span(self.face_counts, LINKS)],
            counts=counts[mesh],
        )
        return (
            vertices,
            self.faces[span(self.face_counts)] - vertices.start,
            *_join([alone], [self.vertex_counts[mesh]]),
        )

    def is_closed(self, vertices: Tensor) -> bool:
        """Whether no mesh has a boundary at these (..., V, 3) vertices, which may have parted its seams."""
        data, sizes = self.data if self.winding_data is None else self.winding_data, self.winding_sizes
        records = mesh_records(data, sizes)
        pairs = data[records.numel() + sizes[LEAVES] * LEAF_SIZE : -LINKS * len(self.faces)]
        pairs = pairs.view(-1, 2).to(vertices.device)
        for first, welded, unwelded, seams in records[:, FIRST_PAIR : FIRST_PAIR + 4].tolist():
            ends = vertices[..., pairs[first + welded + unwelded :][:seams], :]
            if welded if torch.equal(ends[..., 0, :], ends[..., 1, :]) else unwelded:
                return False
        return True


def mesh_records(data: Tensor, sizes: Sequence[int]) -> Tensor:
    return data[: sizes[MESHES] * RECORD].view(sizes[MESHES], RECORD)


def face_weights(data: Tensor, face_count: int) -> Tensor:
    """What each face adds to the winding number: 1, -1 or 0."""
    return data[-LINKS * face_count :].view(face_count, LINKS)[:, -1].long()


class Weighting(NamedTuple):
    """How one mesh's faces decide its inside."""

    weights: Tensor  # (F,): 1, -1 or 0
    is_one_sided: bool  # Whether only a winding number with the sign of the volume is inside


def weightings(data: Tensor, sizes: Sequence[int], face_count: int) -> list[Weighting]:
    records = mesh_records(data, sizes)
    weights = face_weights(data, face_count).tensor_split(records[1:, FIRST_FACE].tolist())
    return list(map(Weighting, weights, map(bool, records[:, IS_ONE_SIDED].tolist())))


def face_meshes(data: Tensor, sizes: Sequence[int], face_count: int) -> Tensor:
    """The mesh that each face belongs to."""
    firsts = mesh_records(data, sizes)[:, FIRST_FACE].long()
    return torch.searchsorted(firsts, torch.arange(face_count, device=data.device), right=True) - 1
