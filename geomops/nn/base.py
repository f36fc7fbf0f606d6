"""A module that holds prepared objects."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..prepared.base import Prepared


class PreparedModule(torch.nn.Module):
    """Moves its prepared attributes (a Topology, Spirals, ...) when the module moves to another device.

    They are not buffers, which `.half()` would round and DistributedDataParallel would overwrite.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for name, value in list(vars(self).items()):
            if isinstance(value, Prepared):
                device = fn(torch.empty(0, device=value.device)).device
                if device != value.device and device.type != "meta":  # No data could come back from meta.
                    setattr(self, name, value.to(device))
        return super()._apply(fn, recurse)
