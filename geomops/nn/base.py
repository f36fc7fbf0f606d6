"""A module that holds prepared objects."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from geomops.fields.mesh_sdf import MeshSDF
from geomops.prepared.base import Prepared


class PreparedModule(torch.nn.Module):
    """Moves its prepared attributes (a Topology, a MeshSDF, ...) when the module moves to another device.

    They are not buffers, which `.half()` would round and DistributedDataParallel would overwrite. A MeshSDF of
    the module's own parameters or buffers answers for whichever tensors have their names at the time.

    >>> module = geomops.nn.PreparedModule()
    >>> module.topology = geomops.Topology([[0, 1, 2]])
    >>> module.half().topology.faces.dtype
    torch.int64
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def destination(device: torch.device) -> torch.device:
            target = fn(torch.empty(0, device=device)).device
            return device if target.type == "meta" else target  # No data could come back from meta.

        for name, value in list(vars(self).items()):
            if isinstance(value, Prepared) and destination(value.device) != value.device:
                setattr(self, name, value.to(destination(value.device)))
        super()._apply(fn, recurse)
        self._link_fields()
        for name, value in list(vars(self).items()):
            if isinstance(value, MeshSDF) and (moved := value._moved(destination)) is not value:
                setattr(self, name, moved)
        return self

    def _link_fields(self, keeps_names: bool = False) -> None:
        if not torch.compiler.is_compiling():
            for value in vars(self).values():
                if isinstance(value, MeshSDF):
                    value._link(self, keeps_names)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, MeshSDF | torch.nn.Module):
            self._link_fields()

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        self._link_fields()

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._link_fields()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._link_fields(keeps_names=True)
