"""A module that holds prepared objects."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..fields.mesh_sdf import MeshSDF
from ..prepared.base import Prepared


class PreparedModule(torch.nn.Module):
    """Moves its prepared attributes (a Topology, a MeshSDF, ...) when the module moves to another device.

    They are not buffers, which `.half()` would round and DistributedDataParallel would overwrite.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def destination(device: torch.device) -> torch.device:
            target = fn(torch.empty(0, device=device)).device
            return device if target.type == "meta" else target  # No data could come back from meta.

        for name, value in list(vars(self).items()):
            if isinstance(value, Prepared) and destination(value.device) != value.device:
                setattr(self, name, value.to(destination(value.device)))
        fields = {name: value for name, value in vars(self).items() if isinstance(value, MeshSDF)}
        before = self._named_tensors() if fields else {}
        super()._apply(fn, recurse)
        after = self._named_tensors() if fields else {}
        successors = {id(old): after[name] for name, old in before.items()}

        def moved(vertices: Tensor) -> Tensor:
            """A field of the module's own parameter or buffer goes on following it."""
            successor = successors.get(id(vertices))
            if successor is None or successor.is_meta:
                return vertices.to(destination(vertices.device))
            return successor

        for name, field in fields.items():
            setattr(self, name, field._follow(moved))
        return self

    def _named_tensors(self) -> dict[str, Tensor]:
        return dict(
            [*self.named_parameters(remove_duplicate=False), *self.named_buffers(remove_duplicate=False)]
        )
