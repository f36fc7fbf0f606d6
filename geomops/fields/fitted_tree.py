"""A triangle tree on the device of some vertices, with geometry that is cached for them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from geomops._runtime import op as op_helper
from geomops._runtime.caching import cache_key
from geomops.ops.mesh_query.arguments import Meshes, as_items
from geomops.ops.mesh_query.kernel_inputs import Structure, fit_geometry, is_captured
from geomops.prepared.base import builder


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


class FittedTree:
    """Keeps the geometry current where that is cheap to tell. The ops check it in any case."""

    def __init__(self, faces: Tensor, data: Tensor, sizes: list[int]) -> None:
        self.faces, self.data, self.sizes = faces, data, sizes
        self.geometry: Tensor | None = None
        self.fitted_to: object = None
        self._captured: list[Tensor] = []  # Earlier geometry that CUDA graphs still read.

    def meshes(self, parts: Sequence[Tensor], items: Tensor) -> Meshes:
        """The arguments of an op, where `items` is the concatenation of the parts."""
        self.refresh(parts)
        if self.faces.device != items.device:
            # A module has moved the vertices, and traced code cannot keep what it moves after them.
            return Meshes(items, self.faces.to(items.device), self.data.to(items.device), self.sizes, None)
        return Meshes(items, self.faces, self.data, self.sizes, self.geometry)

    def refresh(self, parts: Sequence[Tensor]) -> None:
        key = cache_key(parts)
        if key is not None and key != self.fitted_to:
            self._fit(parts)
            self.fitted_to = key

    @builder
    def move(self, device: torch.device) -> None:
        """No data could come back from the meta device, so nothing goes there."""
        if self.faces.device != device and device.type != "meta":
            self._release()
            self.faces, self.data = self.faces.to(device), self.data.to(device)

    def _release(self) -> None:
        if self.geometry is not None and is_captured(self.geometry):
            self._captured.append(self.geometry)
        self.geometry = self.fitted_to = None

    @builder
    def _fit(self, parts: Sequence[Tensor]) -> None:
        items = as_items(joined(parts).detach()).contiguous()
        self._release()
        self.move(items.device)
        if items.device.type in op_helper.KERNEL_DEVICES and not items.is_meta:
            self.geometry = fit_geometry(Structure(items, self.faces, self.data, self.sizes))
