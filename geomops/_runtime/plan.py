"""The fast path: a call like an earlier one skips the checks, and allocates its results as that one did."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import torch_private as private
from .layout import contiguous_strides
from .schema import Spec, Tensors

Run = Callable[[Sequence[Any]], Tensors]  # From the arguments to the results.
_MOST_PLANS = 256


class Plan(NamedTuple):
    run: Run
    requires_grad: bool


class Plans(dict[Hashable, Plan]):
    """By signature. Checks depend only on shapes, dtypes and options, so their verdict can be kept."""

    def add(self, signature: Hashable, plan: Plan) -> Plan:
        if len(self) >= _MOST_PLANS:
            self.clear()
        self[signature] = plan
        return plan


def allocator(specs: Sequence[Spec], device: torch.device) -> Callable[[], tuple[Tensor, ...]]:
    """Makes new, contiguous results."""
    if device.type == "cpu":
        layouts = [(tuple(shape), contiguous_strides(shape), dtype) for shape, dtype in specs]
        makers = [functools.partial(private.empty_on_cpu, *layout) for layout in layouts]
    else:
        # A plan keeps no device memory: one made under torch.compile's CUDA graphs would pin their pool.
        makers = [functools.partial(torch.empty, shape, dtype=dtype, device=device) for shape, dtype in specs]
    return lambda: tuple([make() for make in makers])
