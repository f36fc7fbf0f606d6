"""A triangle tree on the device of some vertices, with geometry that is cached for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime import op as op_helper
from geomops._runtime import torch_private as private
from geomops.ops.mesh_query import common as common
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

    def arguments(self, parts: Sequence[Tensor]) -> tuple[Any, ...]:
        """faces, tree, sizes and geometry, for the concatenation of these vertices."""
        self.refresh(parts)
        device = parts[0].device
        if self.faces.device != device:
            # A module has moved the vertices, and traced code cannot keep what it moves after them.
            return self.faces.to(device), self.data.to(device), self.sizes, None
        return self.faces, self.data, self.sizes, self.geometry

    def refresh(self, parts: Sequence[Tensor]) -> None:
        if not private.is_plain_eager():
            return
        signature = [(private.version_of(part), part.dtype, part.device) for part in parts]
        if signature == self.fitted_to or not all(native.signature((part,)) for part in parts):
            return
        if not (parts[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            self._fit(parts)
            self.fitted_to = signature

    @builder
    def move(self, device: torch.device) -> None:
        """No data could come back from the meta device, so nothing goes there."""
        if self.faces.device != device and device.type != "meta":
            self._release()
            self.faces, self.data = self.faces.to(device), self.data.to(device)

    def _release(self) -> None:
        if self.geometry is not None and common.is_captured(self.geometry):
            self._captured.append(self.geometry)
        self.geometry = self.fitted_to = None

    @builder
    def _fit(self, parts: Sequence[Tensor]) -> None:
        items = common.as_items(joined(parts).detach()).contiguous()
        self._release()
        self.move(items.device)
        if items.device.type in op_helper.KERNEL_DEVICES and not items.is_meta:
            self.geometry = common.fit_geometry(items, self.faces, self.data, self.sizes)
