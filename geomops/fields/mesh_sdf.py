"""A mesh prepared for many distance queries."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from geomops._runtime import op as op_helper
from geomops._runtime import torch_private as private
from geomops._runtime.caching import may_fill_cache
from geomops._runtime.checks import as_tensor, check_finite_vertices, check_shape, check_tensor
from geomops._runtime.indices import check_integer
from geomops.common.mesh_query import Closest, MaxDistance, RayHits, distance_limits, query_options
from geomops.ops.mesh_query.arguments import IndexedMeshes, PointQuery, as_items, pair_with_meshes
from geomops.ops.mesh_query.cast_rays import as_rays, cast_rays_op
from geomops.ops.mesh_query.mesh_sdf import find_closest, find_distance
from geomops.ops.mesh_query.mesh_sdf_lattice import lattice_op
from geomops.ops.mesh_query.winding_number import find_winding_number
from geomops.prepared.base import Prepared
from geomops.prepared.triangle_tree import TriangleTree

from .fitted_tree import FittedTree, joined
from .held_vertices import HeldVertices

_AS_BUILT: Any = "as built"
_LARGE_PACK = 16  # From this many meshes, a query of only one leaves the others unread.


class MeshSDF:
    """The signed distance to a mesh: `sdf(points)` takes (..., P, 3) to (..., P), negative inside.

    Args:
        vertices: (V, 3), or a batch (..., V, 3) with shared faces. The field refers to them: gradients reach
            them, and changes in place are followed.
        faces: (F, 3) indices, or a Topology.
        signed: False skips the sign. A call may override it.
        sign: "solid" is negative within what the mesh encloses, however its faces are wound or repeated.
            "normal" is negative behind the nearest surface, as a floor or a room needs.
        max_distance: a number or (inside, outside), at which distances are clamped. A call may override it.

    >>> sdf = geomops.MeshSDF(*geomops.icosphere(4))
    >>> sdf(torch.tensor([[0.0, 0, 0], [3, 0, 0]])).round(decimals=2)
    tensor([-1.,  2.])
    """

    def __init__(
        self,
        vertices: Any,
        faces: Any,
        *,
        signed: bool = True,
        sign: str = "solid",
        max_distance: MaxDistance = None,
    ) -> None:
        query_options(signed, sign, max_distance)
        vertices = as_tensor(vertices)
        items = as_items(vertices.detach())
        if len(items) == 0:
            raise ValueError(f"vertices must hold at least one mesh, got shape {tuple(vertices.shape)}")
        check_finite_vertices(items)
        tree = TriangleTree([(items[0], faces)], sign)
        self._rebuild([vertices], tree, packed=False, signed=signed, max_distance=max_distance)

    @classmethod
    def pack(
        cls,
        meshes: Iterable[tuple[Any, Any]],
        *,
        signed: bool = True,
        sign: str = "solid",
        max_distance: MaxDistance = None,
    ) -> "MeshSDF":
        """One field of different meshes, each ((V, 3) vertices, faces), with the constructor's options.

        A query's `mesh_index` says which mesh each set of points meets.

        >>> vertices, faces = geomops.icosphere(4)
        >>> pack = geomops.MeshSDF.pack([(vertices, faces), (2 * vertices, faces)])
        >>> pack(torch.zeros(1, 3), mesh_index=[1, 0]).round(decimals=2)
        tensor([[-2.], [-1.]])
        """
        query_options(signed, sign, max_distance)
        parts = [(as_tensor(vertices), faces) for vertices, faces in meshes]
        if not parts:
            raise ValueError("meshes must hold at least one (vertices, faces) pair")
        _check_alike([vertices for vertices, _ in parts], ["V"] * len(parts))
        tree = TriangleTree([(as_items(vertices.detach())[0], faces) for vertices, faces in parts], sign)
        sdf = object.__new__(cls)
        sdf._rebuild(
            [vertices for vertices, _ in parts], tree, packed=True, signed=signed, max_distance=max_distance
        )
        return sdf

    def _rebuild(
        self,
        parts: list[Tensor],
        tree: TriangleTree,
        packed: bool,
        signed: bool,
        max_distance: MaxDistance,
        names: Sequence[str | None] = (),
        follows: bool = False,
    ) -> None:
        """Pickles hold these arguments by their names. `packed` says that the field comes from `pack`."""
        self.signed, self.max_distance = signed, max_distance
        tree = _beside(tree, parts[0])
        self._held, self._tree, self._is_pack = HeldVertices(parts, names, follows), tree, packed
        self._for_distances = self._for_winding = FittedTree(tree.faces, tree.data, tree.sizes)
        if tree.winding_data is not None:
            self._for_winding = FittedTree(tree.faces, tree.winding_data, tree.winding_sizes)
        self._single_meshes: dict[int, tuple[slice, FittedTree]] = {}
        self._for_distances.refresh(parts)

    @property
    def _parts(self) -> list[Tensor]:
        """The vertices of each mesh, or one tensor for all."""
        return self._held.parts

    @property
    def sign(self) -> str:
        """What decides the sign: "solid" or "normal"."""
        return self._tree.purpose

    @property
    def vertices(self) -> Tensor:
        """The vertices as given; for a pack, concatenated."""
        return joined(self._parts)

    @property
    def faces(self) -> Tensor:
        """(F, 3) int64 indices into `vertices`."""
        return self._tree.faces.to(self._parts[0].device, torch.int64)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The batch shape of the vertices; for a pack, its number of meshes."""
        return (len(self._tree.face_counts),) if self._is_pack else tuple(self._parts[0].shape[:-2])

    def update(self, vertices: Tensor | Sequence[Tensor]) -> "MeshSDF":
        """Refit to new vertices of any batch shape, and return self. A pack takes a list, or one concatenation."""
        counts = self._tree.vertex_counts
        if self._is_pack and not isinstance(vertices, Tensor):
            parts = [as_tensor(part) for part in vertices]
            _check_alike(parts, counts)
        else:
            parts = [as_tensor(vertices)]
            check_shape("vertices", parts[0], *(() if self._is_pack else (...,)), sum(counts), 3)
        self._held.replace(parts)
        for tree in (
            self._for_distances,
            self._for_winding,
            *(tree for _, tree in self._single_meshes.values()),
        ):
            tree.fitted_to = None
        self._for_distances.refresh(parts)
        return self

    def _pair(
        self, points: Tensor, mesh_index: Any, tree: FittedTree | None = None
    ) -> tuple[Tensor, IndexedMeshes]:
        """The points as the ops take them, and the meshes that they meet."""
        if self._is_pack != (mesh_index is not None):
            raise ValueError("mesh_index is required for a MeshSDF from pack(), and only for one")
        parts, tree = self._parts, tree or self._for_distances
        if mesh_index is not None:
            mesh = self._only_mesh(points, mesh_index, parts) if tree is self._for_distances else None
            if mesh is None:
                mesh_index = _as_mesh_index(mesh_index, parts[0].device)
            else:
                (parts, tree), mesh_index = self._single_mesh(mesh, parts), None
        vertices = joined(parts)
        points, index = pair_with_meshes(points, vertices, mesh_index)
        return points, IndexedMeshes(index, *tree.meshes(parts, as_items(vertices)))

    def _query(self, points: Tensor, mesh_index: Any, tree: FittedTree | None = None) -> PointQuery:
        points, meshes = self._pair(points, mesh_index, tree)
        return PointQuery(points, *meshes)

    def _only_mesh(self, points: Tensor, mesh_index: Any, parts: list[Tensor]) -> int | None:
        """The one mesh of a large pack that a query meets, if the others need not even get a zero gradient."""
        count = len(self._tree.face_counts)
        if count < _LARGE_PACK or not may_fill_cache(parts[0]) or not isinstance(points, Tensor):
            return None
        if not isinstance(mesh_index, int):
            index = as_tensor(mesh_index)
            if not (index.is_cpu and index.numel() == 1 and index.dim() <= points.dim() - 2):
                return None
            check_integer("mesh_index", index)
            mesh_index = int(index)
        if len(parts) > 1 and torch.is_grad_enabled() and any([part.requires_grad for part in parts]):
            return None
        return mesh_index if 0 <= mesh_index < count else None

    def _single_mesh(self, mesh: int, parts: list[Tensor]) -> tuple[list[Tensor], FittedTree]:
        if mesh not in self._single_meshes:
            rows, *structure = self._tree.cut_out(mesh)
            self._single_meshes[mesh] = rows, FittedTree(*structure)
        rows, tree = self._single_meshes[mesh]
        return [parts[0][rows] if len(parts) == 1 else parts[mesh]], tree

    def _options(self, signed: bool | None, max_distance: MaxDistance) -> tuple[str, float, float]:
        return query_options(
            self.signed if signed is None else signed,
            self._tree.purpose,
            self.max_distance if max_distance is _AS_BUILT else max_distance,
        )

    def __call__(
        self,
        points: Tensor,
        *,
        mesh_index: Any = None,
        signed: bool | None = None,
        max_distance: MaxDistance = _AS_BUILT,
    ) -> Tensor:
        """The (..., P) distances of (..., P, 3) points, with the constructor's options unless they are given.

        For a pack, `mesh_index` has the batch shape of the points, or broadcasts with it.
        """
        return find_distance(self._query(points, mesh_index), *self._options(signed, max_distance))

    def closest(
        self,
        points: Tensor,
        *,
        mesh_index: Any = None,
        signed: bool | None = None,
        max_distance: MaxDistance = _AS_BUILT,
    ) -> Closest:
        """The `Closest` place on the mesh to each of (..., P, 3) points. The options are those of a call."""
        return find_closest(self._query(points, mesh_index), *self._options(signed, max_distance))

    def winding_number(self, points: Tensor, *, mesh_index: Any = None) -> Tensor:
        """(..., P) solid angles over 4π: 1 inside a closed, outward mesh, 0 outside, and between near an opening."""
        return find_winding_number(self._query(points, mesh_index, self._for_winding))

    def cast_rays(
        self,
        origins: Tensor,
        directions: Tensor,
        *,
        max_distance: float | None = None,
        mesh_index: Any = None,
    ) -> RayHits:
        """The first face that each ray meets, from either side: origin + distance · direction, distance ≥ 0.

        No ray passes between faces that share an edge or a corner. Gradients reach the origins, the directions
        and the vertices.

        Args:
            origins, directions: (..., P, 3). They broadcast, so that either may be a single (3,).
            max_distance: a hit beyond it is a miss. The constructor's does not apply to rays.
            mesh_index: for a pack, as in a query.

        Returns:
            The `RayHits`, whose distances are in units of the directions' lengths.

        >>> sdf = geomops.MeshSDF(*geomops.icosphere(4))
        >>> directions = torch.tensor([[-1.0, 0, 0], [0, 1, 0]])
        >>> sdf.cast_rays(torch.tensor([3.0, 0, 0]), directions).distance.round(decimals=2)
        tensor([2., inf])
        """
        origins, directions = as_rays(origins, directions, self._parts[0])
        origins, meshes = self._pair(origins, mesh_index)
        if directions.shape != origins.shape:
            directions = directions.expand(origins.shape)
        _, limit = distance_limits(max_distance, signed=False)
        distance, barycentric, face = cast_rays_op(origins, directions, *meshes, limit)
        return RayHits(distance=distance, face=face, barycentric=barycentric)

    def on_lattice(self, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        """(*batch_shape, X, Y, Z) distances at the nodes x × y × z. Without a gradient, no points are stored."""
        for name, axis in zip("xyz", (x, y, z), strict=True):
            check_tensor(name, axis)
        vertices, shape = self.vertices, (*self.batch_shape, x.shape[0], y.shape[0], z.shape[0])
        if vertices.device.type in op_helper.KERNEL_DEVICES and not any(
            map(private.may_be_differentiated, (vertices, x, y, z))
        ):
            meshes = self._for_distances.meshes(self._parts, as_items(vertices))
            (distances,) = lattice_op(x, y, z, *meshes, *self._options(None, _AS_BUILT))
            return distances.view(shape)
        every_mesh = torch.arange(shape[0], device=vertices.device) if self._is_pack else None
        return self(torch.cartesian_prod(x, y, z), mesh_index=every_mesh).view(shape)

    @property
    def is_closed(self) -> bool:
        """Whether every mesh, once welded and repaired, has no boundary."""
        return self._tree.is_closed(self.vertices.detach())

    def to(self, device: torch.device | str | int) -> "MeshSDF":
        """A new MeshSDF of `vertices.to(device)`."""
        return self._with([part.to(device) for part in self._parts])

    def _link(self, module: torch.nn.Module, keeps_names: bool) -> None:
        """Follows those of the vertices that are parameters or buffers of the module, by their names."""
        if self._held.link(module, keeps_names):
            self._for_distances.fitted_to = self._for_winding.fitted_to = None

    def _moved(self, destination: Callable[[torch.device], torch.device]) -> "MeshSDF":
        """For a module that has moved: this field if all its vertices went along, or else a new one."""
        parts = self._parts
        moved = [part.to(destination(part.device)) for part in parts]
        if any(new is not old for new, old in zip(moved, parts, strict=True)):
            return self._with(moved)
        self._tree = _beside(self._tree, parts[0])
        for tree in self._for_distances, self._for_winding:
            tree.move(parts[0].device)
        if parts[0].is_cuda:  # On CPU, vertices that are still to be loaded would raise.
            self._for_distances.refresh(parts)
        return self

    def _sources(self) -> dict[str, Any]:
        self._tree = _beside(self._tree, self._parts[0])
        return {
            "parts": [x if isinstance(x, torch.nn.Parameter) else x.detach() for x in self._parts],
            "tree": self._tree,
            "packed": self._is_pack,
            "signed": self.signed,
            "max_distance": self.max_distance,
            "names": self._held.names,
            "follows": self._held.follows,
        }

    def _with(
        self, parts: list[Tensor], names: Sequence[str | None] = (), follows: bool = False
    ) -> "MeshSDF":
        sdf = object.__new__(type(self))
        sdf._rebuild(parts, self._tree, self._is_pack, self.signed, self.max_distance, names, follows)
        return sdf

    def __deepcopy__(self, memo: dict[int, Any]) -> "MeshSDF":
        """A copy is detached, but a Parameter stays one. A copied PreparedModule finds its vertices by name."""
        parts = [
            copy.deepcopy(x, memo) if isinstance(x, torch.nn.Parameter) else x.detach().clone()
            for x in self._parts
        ]
        return self._with(parts, self._held.names, self._held.follows)

    # A field can be updated, so it is no Prepared object, but it pickles as they do.
    __getstate__: Any = Prepared.__getstate__
    __setstate__: Any = Prepared.__setstate__


def _beside(tree: TriangleTree, vertices: Tensor) -> TriangleTree:
    return tree if tree.faces.device == vertices.device or vertices.is_meta else tree.to(vertices.device)


def _as_mesh_index(given: Any, device: torch.device) -> Tensor:
    """As int64 on the device, without waiting for it."""
    if isinstance(given, int):
        return torch.full((), given, dtype=torch.int64, device=device)
    index = as_tensor(given)
    check_integer("mesh_index", index)
    if not (index.is_cpu and device.type == "cuda"):
        return index.to(device, torch.int64)
    if not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing() and index.numel() > 0:
        # A captured copy would read host memory that is gone by the replay.
        return torch.stack([_as_mesh_index(i, device) for i in index.flatten().tolist()]).view(index.shape)
    # The driver takes ordinary host memory at once, so this new copy of it may be freed.
    return index.to(torch.int64, copy=True).to(device, non_blocking=True)


def _check_alike(parts: Sequence[Tensor], counts: Sequence[int | str]) -> None:
    if len(parts) != len(counts):
        raise ValueError(f"vertices must list {len(counts)} meshes, got {len(parts)}")
    for i, (part, count) in enumerate(zip(parts, counts, strict=True)):
        check_shape(f"the vertices of mesh {i}", part, count, 3)
        if (part.dtype, part.device) != (parts[0].dtype, parts[0].device):
            raise ValueError(
                f"mesh {i} is {part.dtype} on {part.device}, but mesh 0 is {parts[0].dtype} on {parts[0].device}"
            )
