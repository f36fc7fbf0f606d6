"""Every use of torch's private API. The contract suite runs it on the oldest and newest supported torch."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._functorch import pyfunctorch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad, profiler
from torch.utils import _pytree

_C: Any = torch._C
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
pytree: Any = _pytree
register_pytree_node = _pytree.register_pytree_node
AttributeKey = _pytree.GetAttrKey
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
outside_transforms: Any = pyfunctorch.temporarily_clear_interpreter_stack
without_autocast = _C._DisableAutocast
# (shape, strides, dtype) -> a tensor. Inductor's code allocates with it, in a third of torch.empty's time.
empty_on_cpu: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cpu

_ORDINARY = "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
_UNUSUAL_KEYS = ~functools.reduce(
    operator.or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, key)).raw_repr() for key in _ORDINARY.split())
)
_thread_keys = _C._dispatch_tls_local_include_set


def is_plain_eager() -> bool:
    """Whether nothing (a compiler, transform, mode, tracer or profiler) needs to see calls dispatched."""
    return not (
        torch.compiler.is_compiling()
        or _thread_keys().raw_repr() & _UNUSUAL_KEYS
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


def is_exporting_to_onnx() -> bool:
    """torch.onnx is imported on first use, which takes long, and no export can run before that."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def name_result_type(kind: Any, name: str) -> None:
    """torch.export saves a program that returns a NamedTuple only if the type has a name."""
    _pytree._register_namedtuple(kind, serialized_type_name=name)


def current_stream(device: int) -> int | None:
    """The handle of a CUDA device's stream, or None if another device is the current one.

    The public calls build a Stream object and a device guard, which takes longer than a launch.
    """
    return _C._cuda_getCurrentRawStream(device) if device == _C._cuda_getDevice() else None


def first_unwrapped(tensor: Tensor) -> Tensor:
    """The tensor behind torch.func's wrappers, and of a mapped one the first item. Use it `outside_transforms`."""
    if not _C._functorch.is_functorch_wrapped_tensor(tensor):
        return tensor.detach()
    inner, axis = first_unwrapped(_C._functorch.get_unwrapped(tensor)), _C._functorch.maybe_get_bdim(tensor)
    return inner if axis < 0 else inner.select(axis, 0)


def has_tangent(tensor: Tensor) -> bool:
    # Unpacking under inference mode trips an internal assertion, and no tangent can exist there.
    return not torch.is_inference_mode_enabled() and torch._unpack_dual(tensor, 0)[1] is not None


def forward_mode_active() -> bool:
    layers = _C._functorch.get_interpreter_stack() or ()
    return forward_ad._current_level >= 0 or any(
        layer.key() == _C._functorch.TransformType.Jvp for layer in layers
    )


def may_be_differentiated(tensor: Tensor) -> bool:
    tracked = tensor.requires_grad and torch.is_grad_enabled()
    return tracked or _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def requested_gradients(context: Any) -> list[bool]:
    """`needs_input_grad`, less the inputs that do not lead to what this call of autograd was asked for."""
    wanted = list(context.needs_input_grad)
    places = [i for i, need in enumerate(wanted) if need]
    nodes = [node for node, _ in context.next_functions if node is not None]
    for i, node in zip(places[::-1], nodes[::-1], strict=True):
        # The last one left must be wanted. Asking raises, slowly, for a leaf whose gradient is returned.
        if wanted.count(True) > 1:
            with contextlib.suppress(RuntimeError):
                wanted[i] = _C._will_engine_execute_node(node)
    return wanted


def version_of(tensor: Tensor) -> int:
    """A hint that a tensor has changed in place. Fused optimisers and inference mode leave it as it is."""
    return 0 if tensor.is_inference() else tensor._version


def redispatch(overload: Any, keys: Any, arguments: Iterable[object]) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return overload.redispatch(keys & _C._after_autograd_keyset, *arguments)


@contextlib.contextmanager
def _grad_modes(reverse: bool, forward: bool) -> Iterator[None]:
    with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):
        yield


def apply_at_this_level(function: Any, run: Callable[[Any], Any], arguments: Iterable[object]) -> Any:
    """Apply a SingleLevelFunction from an Autograd kernel, leaving outer transforms able to record `run`."""
    if not transforms_active():
        return function.apply(run, *arguments)
    modes = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()

    def run_with_modes(inner: Any) -> Any:
        with _grad_modes(*modes):
            return run(inner)

    with enable_single_level_autograd_function():
        return function.apply(run_with_modes, *arguments)
