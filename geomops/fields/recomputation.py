"""Evaluating a field again in the backward, with a check that it is still the same field.

torch.utils.checkpoint compares only shapes, so it gives a wrong gradient for a field that has changed.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from geomops._runtime import native
from geomops._runtime import torch_private as private
from geomops._runtime.dtypes import at_least_float32

_EXCERPT_SIDE = 16
_ROUNDINGS = 16  # Two evaluations may differ by this many roundings, since atomic sums have no fixed order.
_CHANGED = (
    "the field gave another result in the backward than in the forward, so recompute=True cannot give its "
    "gradient. Keep what it reads (closure variables, parameters, a MeshSDF's vertices) unchanged until the "
    "backward, or use recompute=False"
)


@dataclass
class _Slot:
    """Stands in the graph for a tensor that autograd saved."""

    tensor: Tensor | None
    version: int
    tracked: bool
    refilled: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "_Slot":
        return cls(tensor.detach(), private.version_of(tensor), tensor.requires_grad)

    def read(self) -> Tensor:
        assert self.tensor is not None
        if private.version_of(self.tensor) != self.version:  # Autograd leaves this check to the hooks.
            raise RuntimeError("a tensor that the field's gradient needs has been modified in place")
        return self.tensor


def _layout(values: Tensor, slots: list[_Slot]) -> list[object]:
    tensors = [values, *(slot.tensor for slot in slots if slot.tensor is not None)]
    return [(x.shape, x.dtype, x.device) for x in tensors] + [slot.tracked for slot in slots]


def _evidence(values: Tensor, slots: list[_Slot]) -> list[Tensor]:
    """The values, and excerpts of weights and activations, since a layer of zeros can hide a change from the values."""
    found = [values.detach().clone()]
    for slot in slots:
        x = slot.tensor
        if x is None or not x.is_floating_point() or x.layout != torch.strided:
            continue
        # What is neither differentiable nor per point may be a kernel's workspace, which is not all written.
        if slot.tracked or values.shape[-1] in x.shape:
            found.append(x[tuple(slice(None, None, n // _EXCERPT_SIDE + 1) for n in x.shape)].clone())
    return found


def _differ(first: Tensor, second: Tensor) -> Tensor:
    """Whether they differ by more than rounding, as a boolean on their device."""
    own_rounding = torch.finfo(first.dtype).eps
    first, second = at_least_float32(first), at_least_float32(second)
    size = first.abs().nan_to_num_(0, 0)
    allowed = own_rounding * size + _ROUNDINGS * torch.finfo(first.dtype).eps * (size + size.mean())
    return (((first - second).abs() > allowed) | (first.isnan() != second.isnan())).any()


def can_recompute(device: torch.device) -> bool:
    """Compilers and transforms choose what to keep themselves, and a CUDA graph could not read the comparison."""
    return torch.is_grad_enabled() and not (
        torch.compiler.is_compiling()
        or private.transforms_active()
        or private.forward_mode_active()
        or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    )


class Recomputation:
    """Calling it gives compute(), whose graph holds no activations until the backward computes them again."""

    def __init__(self, compute: Callable[[], Tensor], device: torch.device, releases_memory: bool) -> None:
        self.compute, self.releases_memory = compute, releases_memory
        self.gpus = [device] if device.type == "cuda" else []
        self.random_states = torch.get_rng_state(), [torch.cuda.get_rng_state(gpu) for gpu in self.gpus]
        self.autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(gpu.type for gpu in self.gpus)}
        ]

    def __call__(self) -> Tensor:
        values, slots = self._run()
        if values.requires_grad:
            self.evidence, self.layout = _evidence(values, slots), _layout(values, slots)
            self.slots = [weakref.ref(slot) for slot in slots]
            for slot in slots:
                slot.tensor = None
        return values

    def _run(self) -> tuple[Tensor, list[_Slot]]:
        if self.releases_memory:
            native.run_cpu("release_freed_memory")
        slots: list[_Slot] = []

        def pack(tensor: Tensor) -> _Slot:
            slots.append(_Slot.of(tensor))
            return slots[-1]

        try:
            with saved_tensors_hooks(pack, self._unpack):
                return self.compute(), slots.copy()
        finally:
            slots.clear()  # The graph keeps `pack`, which must not keep every slot alive.

    def _unpack(self, slot: _Slot) -> Tensor:
        if slot.tensor is not None and not slot.refilled:
            return slot.read()  # The field is taking a gradient of its own.
        if slot.tensor is None:
            self._refill()
        tensor, slot.tensor = slot.read(), None
        return tensor

    @contextlib.contextmanager
    def _as_in_the_forward(self) -> Iterator[None]:
        with torch.random.fork_rng(self.gpus), torch.enable_grad(), contextlib.ExitStack() as stack:
            on_cpu, on_gpus = self.random_states
            torch.set_rng_state(on_cpu)
            for gpu, state in zip(self.gpus, on_gpus, strict=True):
                torch.cuda.set_rng_state(state, gpu)
            for kind, dtype, enabled in self.autocasts:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            yield

    def _refill(self) -> None:
        with self._as_in_the_forward():
            values, slots = self._run()
        if _layout(values, slots) != self.layout:
            raise RuntimeError(_CHANGED)
        pairs = zip(self.evidence, _evidence(values, slots), strict=True)
        if torch.stack([_differ(*pair).to(values.device) for pair in pairs]).any():
            raise RuntimeError(_CHANGED)
        for reference, again in zip(self.slots, slots, strict=True):
            if (slot := reference()) is not None:
                slot.tensor, slot.version, slot.refilled = again.tensor, again.version, True
