"""A mesh prepared for many distance queries."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import native
from .._runtime import op as op_helper
from .._runtime import torch_private as private
from .._runtime.checks import as_tensor, check_finite_vertices, check_integer, check_shape, check_tensor
from ..ops import mesh_common as common
from ..ops.cast_rays import as_rays, cast_rays_op
from ..ops.mesh_sdf import find_closest, find_distance, lattice_op
from ..ops.winding_number import winding_op
from ..prepared.base import PICKLE_VERSION, builder, check_version
from ..prepared.triangle_tree import TriangleTree
from ..reference.cast_rays import RayHits
from ..reference.mesh_sdf import Closest, MaxDistance, distance_limits

_AS_BUILT: Any = "as built"


class MeshSDF:
    """The signed distance to a mesh: `sdf(points)` takes (..., P, 3) to (..., P), negative inside.

    It refers to `vertices`, (V, 3) or a batch (..., V, 3) with shared faces. Gradients reach them, and
    changes in place are followed. `signed` and `max_distance` are as in `mesh_sdf`; a call may override them.
    """

    def __init__(
        self, vertices: Any, faces: Any, *, signed: bool = True, max_distance: MaxDistance = None
    ) -> None:
        vertices = as_tensor(vertices)
        items = common.as_items(vertices.detach())
        if len(items) == 0:
            raise ValueError(f"vertices must hold at least one mesh, got shape {tuple(vertices.shape)}")
        check_finite_vertices(items)
        self._start([vertices], TriangleTree([(items[0], faces)]), False, signed, max_distance)

    @classmethod
    def pack(
        cls, meshes: Iterable[tuple[Any, Any]], *, signed: bool = True, max_distance: MaxDistance = None
    ) -> "MeshSDF":
        """Different meshes, each ((V, 3) vertices, faces). A query's `mesh_index` says which one it meets."""
        parts = [(as_tensor(vertices), faces) for vertices, faces in meshes]
        if not parts:
            raise ValueError("meshes must hold at least one (vertices, faces) pair")
        _check_alike([vertices for vertices, _ in parts], ["V"] * len(parts))
        tree = TriangleTree([(common.as_items(vertices.detach())[0], faces) for vertices, faces in parts])
        sdf = object.__new__(cls)
        sdf._start([vertices for vertices, _ in parts], tree, True, signed, max_distance)
        return sdf

    def _start(
        self, parts: list[Tensor], tree: TriangleTree, packed: bool, signed: bool, max_distance: MaxDistance
    ) -> None:
        distance_limits(max_distance, signed)
        self.signed, self.max_distance = signed, max_distance
        self._parts, self._tree, self._packed = parts, tree, packed
        self._geometry: Tensor | None = None
        self._fitted_to: object = None
        self._captured: list[Tensor] = []  # Earlier geometry that CUDA graphs still read.
        self._refresh()

    @property
    def vertices(self) -> Tensor:
        """The vertices as given; for a pack, concatenated."""
        return self._parts[0] if len(self._parts) == 1 else torch.cat(self._parts)

    @property
    def faces(self) -> Tensor:
        """(F, 3) int64 indices into `vertices`."""
        return self._tree.faces.long()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The batch shape of the vertices; for a pack, its number of meshes."""
        return (len(self._tree.face_counts),) if self._packed else tuple(self._parts[0].shape[:-2])

    def update(self, vertices: Tensor | Sequence[Tensor]) -> "MeshSDF":
        """Refit to new vertices of any batch shape, and return self. A pack takes a list, or one concatenation."""
        counts = self._tree.vertex_counts
        if self._packed and not isinstance(vertices, Tensor):
            parts = [as_tensor(part) for part in vertices]
            _check_alike(parts, counts)
        else:
            parts = [as_tensor(vertices)]
            check_shape("vertices", parts[0], *(() if self._packed else (...,)), sum(counts), 3)
        self._parts, self._fitted_to = parts, None
        self._refresh()
        return self

    def _refresh(self) -> None:
        """Keeps the cached geometry current where that is cheap to tell. The ops check it in any case."""
        if not private.is_plain_eager():
            return
        signature = [(private.version_of(part), part.dtype, part.device) for part in self._parts]
        if signature == self._fitted_to or not all(native.signature((part,)) for part in self._parts):
            return
        if not (self._parts[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            self._fit()
            self._fitted_to = signature

    @builder
    def _fit(self) -> None:
        if self._geometry is not None and common.is_captured(self._geometry):
            self._captured.append(self._geometry)
        items, self._geometry = common.as_items(self.vertices.detach()).contiguous(), None
        if self._tree.faces.device != items.device:
            self._tree = self._tree.to(items.device)
        if items.device.type in op_helper.KERNEL_DEVICES:
            self._geometry = common.fit_geometry(items, self._tree)

    def _mesh_arguments(self) -> tuple[Any, ...]:
        self._refresh()
        tree, device = self._tree, self._parts[0].device
        if tree.faces.device != device:
            # A module has moved the vertices, and traced code cannot keep what it moves after them.
            return tree.faces.to(device), tree.data.to(device), tree.sizes, None
        return tree.faces, tree.data, tree.sizes, self._geometry

    def _arguments(self, points: Tensor, mesh_index: Any) -> tuple[Any, ...]:
        if self._packed != (mesh_index is not None):
            raise ValueError("mesh_index is required for a MeshSDF from pack(), and only for one")
        if mesh_index is not None:
            mesh_index = _as_mesh_index(mesh_index, self._parts[0].device)
        return *common.query_arguments(points, self.vertices, mesh_index), *self._mesh_arguments()

    def _options(self, signed: bool | None, max_distance: MaxDistance) -> tuple[bool, float, float]:
        signed = bool(self.signed if signed is None else signed)
        return signed, *distance_limits(
            self.max_distance if max_distance is _AS_BUILT else max_distance, signed
        )

    def __call__(
        self,
        points: Tensor,
        *,
        mesh_index: Any = None,
        signed: bool | None = None,
        max_distance: MaxDistance = _AS_BUILT,
    ) -> Tensor:
        """For a pack, `mesh_index` has the batch shape of the points, or broadcasts with it."""
        return find_distance(*self._arguments(points, mesh_index), *self._options(signed, max_distance))

    def closest(
        self,
        points: Tensor,
        *,
        mesh_index: Any = None,
        signed: bool | None = None,
        max_distance: MaxDistance = _AS_BUILT,
    ) -> Closest:
        """The distance, face, barycentric weights, closest point and unit gradient. A pack's faces count per mesh."""
        return find_closest(*self._arguments(points, mesh_index), *self._options(signed, max_distance))

    def winding_number(self, points: Tensor, *, mesh_index: Any = None) -> Tensor:
        """1 inside a closed, outward mesh and 0 outside; in between near an opening."""
        return winding_op(*self._arguments(points, mesh_index))[0]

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
            `distance` (..., P), in units of the direction's length and inf on a miss; `face` (..., P), -1 on a
            miss; and `barycentric` (..., P, 3), the weights of that face's corners.
        """
        origins, directions = as_rays(origins, directions, self._parts[0])
        origins, *mesh = self._arguments(origins, mesh_index)
        if directions.shape != origins.shape:
            directions = directions.expand(origins.shape)
        _, limit = distance_limits(max_distance, signed=False)
        distance, barycentric, face = cast_rays_op(origins, directions, *mesh, limit)
        return RayHits(distance=distance, face=face, barycentric=barycentric)

    def on_lattice(self, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        """(*batch_shape, X, Y, Z) distances at the nodes x × y × z. Without a gradient, no points are stored."""
        for name, axis in zip("xyz", (x, y, z), strict=True):
            check_tensor(name, axis)
        vertices, shape = self.vertices, (*self.batch_shape, x.shape[0], y.shape[0], z.shape[0])
        if vertices.device.type in op_helper.KERNEL_DEVICES and not any(
            map(private.may_be_differentiated, (vertices, x, y, z))
        ):
            mesh = common.as_items(vertices), *self._mesh_arguments()
            return lattice_op(x, y, z, *mesh, *self._options(None, _AS_BUILT))[0].view(shape)
        every_mesh = torch.arange(shape[0], device=vertices.device) if self._packed else None
        return self(torch.cartesian_prod(x, y, z), mesh_index=every_mesh).view(shape)

    @property
    def is_closed(self) -> bool:
        """Whether every mesh, once welded and repaired, has no boundary."""
        return self._tree.is_closed(self.vertices.detach())

    def to(self, device: torch.device | str | int) -> "MeshSDF":
        """A new MeshSDF of `vertices.to(device)`."""
        return self._with([part.to(device) for part in self._parts])

    def _follow(self, moved: Callable[[Tensor], Tensor]) -> "MeshSDF":
        """For a module that has moved: this field if it has the same vertices still, or else a new one."""
        parts = [moved(part) for part in self._parts]
        if any(new is not old for new, old in zip(parts, self._parts, strict=True)):
            return self._with(parts)
        self._refresh()
        return self

    def _with(self, parts: list[Tensor]) -> "MeshSDF":
        sdf = object.__new__(type(self))
        sdf._start(parts, self._tree, self._packed, self.signed, self.max_distance)
        return sdf

    # Copies are detached. A Parameter is copied as one, so a copied module's field follows its own parameter.
    def __deepcopy__(self, memo: dict[int, Any]) -> "MeshSDF":
        return self._with(
            [
                copy.deepcopy(x, memo) if isinstance(x, torch.nn.Parameter) else x.detach().clone()
                for x in self._parts
            ]
        )

    def __getstate__(self) -> dict[str, Any]:
        parts = [x if isinstance(x, torch.nn.Parameter) else x.detach() for x in self._parts]
        options = {"packed": self._packed, "signed": self.signed, "max_distance": self.max_distance}
        return {"version": PICKLE_VERSION, "parts": parts, "tree": self._tree, **options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        check_version("MeshSDF", fields.pop("version"), PICKLE_VERSION)
        self._start(**fields)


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
