"""A mesh prepared for many distance queries."""

import copy
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from geomops._runtime import op as op_helper
from geomops._runtime import torch_private as private
from geomops._runtime.checks import as_tensor, check_finite_vertices, check_shape, check_tensor
from geomops._runtime.indices import check_integer
from geomops.common.mesh_query import Closest, MaxDistance, RayHits, distance_limits, query_options
from geomops.ops.mesh_query import common as common
from geomops.ops.mesh_query.cast_rays import as_rays, cast_rays_op
from geomops.ops.mesh_query.mesh_sdf import find_closest, find_distance, lattice_op
from geomops.ops.mesh_query.winding_number import winding_op
from geomops.prepared.base import PICKLE_VERSION, check_version
from geomops.prepared.triangle_tree import TriangleTree

from .fitted_tree import FittedTree, joined

_AS_BUILT: Any = "as built"
_LARGE_PACK = 16  # From this many meshes, a query of only one leaves the others unread.


class MeshSDF:
    """The signed distance to a mesh: `sdf(points)` takes (..., P, 3) to (..., P), negative inside.

    It refers to `vertices`, (V, 3) or a batch (..., V, 3) with shared faces. Gradients reach them, and
    changes in place are followed. `signed`, `sign` and `max_distance` are as in `mesh_sdf`. A call may
    override `signed` and `max_distance`.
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
        items = common.as_items(vertices.detach())
        if len(items) == 0:
            raise ValueError(f"vertices must hold at least one mesh, got shape {tuple(vertices.shape)}")
        check_finite_vertices(items)
        self._start([vertices], TriangleTree([(items[0], faces)], sign), False, signed, max_distance)

    @classmethod
    def pack(
        cls,
        meshes: Iterable[tuple[Any, Any]],
        *,
        signed: bool = True,
        sign: str = "solid",
        max_distance: MaxDistance = None,
    ) -> "MeshSDF":
        """Different meshes, each ((V, 3) vertices, faces). A query's `mesh_index` says which one it meets."""
        query_options(signed, sign, max_distance)
        parts = [(as_tensor(vertices), faces) for vertices, faces in meshes]
        if not parts:
            raise ValueError("meshes must hold at least one (vertices, faces) pair")
        _check_alike([vertices for vertices, _ in parts], ["V"] * len(parts))
        tree = TriangleTree(
            [(common.as_items(vertices.detach())[0], faces) for vertices, faces in parts], sign
        )
        sdf = object.__new__(cls)
        sdf._start([vertices for vertices, _ in parts], tree, True, signed, max_distance)
        return sdf

    def _start(
        self,
        parts: list[Tensor],
        tree: TriangleTree,
        packed: bool,
        signed: bool,
        max_distance: MaxDistance,
        names: list[str | None] | None = None,
        follows: bool = False,
    ) -> None:
        self.signed, self.max_distance = signed, max_distance
        tree = _beside(tree, parts[0])
        self._given, self._tree, self._packed = parts, tree, packed
        # The module that holds the vertices, their names in it, and whether no update has replaced them.
        self._owner: Callable[[], torch.nn.Module | None] | None = None
        self._names, self._follows = names or [], follows
        self._for_distances = self._for_winding = FittedTree(tree.faces, tree.data, tree.sizes)
        if tree.winding_data is not None:
            self._for_winding = FittedTree(tree.faces, tree.winding_data, tree.winding_sizes)
        self._single_meshes: dict[int, tuple[slice, FittedTree]] = {}
        self._for_distances.refresh(parts)

    @property
    def _parts(self) -> list[Tensor]:
        """The vertices of each mesh, or one tensor for all."""
        return self._held_parts() if self._follows else self._given

    def _held_parts(self) -> list[Tensor]:
        owner = None if self._owner is None else self._owner()
        if owner is None or len(self._names) != len(self._given):
            return self._given
        named = zip(self._names, self._given, strict=True)
        return [given if name is None else _attribute(owner, name, given) for name, given in named]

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
        self._given = parts
        self._follows = len(parts) == len(self._names) and all(
            new is held for new, held in zip(parts, self._held_parts(), strict=True)
        )
        for tree in (
            self._for_distances,
            self._for_winding,
            *(tree for _, tree in self._single_meshes.values()),
        ):
            tree.fitted_to = None
        self._for_distances.refresh(parts)
        return self

    def _arguments(self, points: Tensor, mesh_index: Any, tree: FittedTree | None = None) -> tuple[Any, ...]:
        """The first seven arguments of an op."""
        if self._packed != (mesh_index is not None):
            raise ValueError("mesh_index is required for a MeshSDF from pack(), and only for one")
        parts, tree = self._parts, tree or self._for_distances
        if mesh_index is not None:
            mesh = self._only_mesh(points, mesh_index, parts) if tree is self._for_distances else None
            if mesh is None:
                mesh_index = _as_mesh_index(mesh_index, parts[0].device)
            else:
                (parts, tree), mesh_index = self._single_mesh(mesh, parts), None
        return *common.query_arguments(points, joined(parts), mesh_index), *tree.arguments(parts)

    def _only_mesh(self, points: Tensor, mesh_index: Any, parts: list[Tensor]) -> int | None:
        """The one mesh of a large pack that a query meets, if the others need not even get a zero gradient."""
        count = len(self._tree.face_counts)
        if count < _LARGE_PACK or not private.is_plain_eager() or not isinstance(points, Tensor):
            return None
        if not isinstance(mesh_index, int):
            index = as_tensor(mesh_index)
            if not (index.is_cpu and index.numel() == 1 and index.dim() <= points.dim() - 2):
                return None
            check_integer("mesh_index", index)
            mesh_index = int(index)
        if len(parts) > 1 and torch.is_grad_enabled() and any([part.requires_grad for part in parts]):
            return None
        if parts[0].is_cuda and torch.cuda.is_current_stream_capturing():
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
        return winding_op(*self._arguments(points, mesh_index, self._for_winding))[0]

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
            mesh = common.as_items(vertices), *self._for_distances.arguments(self._parts)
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

    def _link(self, module: torch.nn.Module, keeps_names: bool) -> None:
        """Follows those of the vertices that are parameters or buffers of the module, by their names."""
        owner = None if self._owner is None else self._owner()
        if owner is not None and owner is not module:
            return
        if keeps_names and any(self._names):
            self._owner = weakref.ref(module)
        self._given = self._parts
        by_identity = {id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())}
        known = self._names if self._follows and self._owner is not None else []
        names = [
            name or by_identity.get(id(part))
            for part, name in itertools.zip_longest(self._given, known[: len(self._given)])
        ]
        if any(names):
            self._owner, self._names, self._follows = weakref.ref(module), names, True
        elif self._owner is None:
            self._names, self._follows = [], False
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

    def _with(self, parts: list[Tensor], **link: Any) -> "MeshSDF":
        sdf = object.__new__(type(self))
        sdf._start(parts, self._tree, self._packed, self.signed, self.max_distance, **link)
        return sdf

    # Copies are detached, but a Parameter stays one. A copied PreparedModule finds its vertices by their names.
    def __deepcopy__(self, memo: dict[int, Any]) -> "MeshSDF":
        parts = [
            copy.deepcopy(x, memo) if isinstance(x, torch.nn.Parameter) else x.detach().clone()
            for x in self._parts
        ]
        return self._with(parts, names=self._names, follows=self._follows)

    def __getstate__(self) -> dict[str, Any]:
        parts = [x if isinstance(x, torch.nn.Parameter) else x.detach() for x in self._parts]
        self._tree = _beside(self._tree, parts[0])
        options = {"packed": self._packed, "signed": self.signed, "max_distance": self.max_distance}
        link = {"names": self._names, "follows": self._follows}
        return {"version": PICKLE_VERSION, "parts": parts, "tree": self._tree, **options, **link}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        check_version("MeshSDF", fields.pop("version"), PICKLE_VERSION)
        self._start(**fields)


def _beside(tree: TriangleTree, vertices: Tensor) -> TriangleTree:
    return tree if tree.faces.device == vertices.device or vertices.is_meta else tree.to(vertices.device)


def _attribute(module: Any, dotted_name: str, last_known: Tensor) -> Tensor:
    """A module may lack the tensor for a moment, while a parametrisation takes its place."""
    for name in dotted_name.split("."):
        module = getattr(module, name, None)
    return last_known if module is None else module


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
