"""What runs an op on arguments that have passed its checks, with as little Python as a call allows."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import native
from . import torch_private as private
from .layout import contiguous_strides

Spec = tuple[Sequence[int], torch.dtype]
Run = Callable[[Any], Any]  # The arguments, as a tuple -> the results.


def allocator(specs: Sequence[Spec], device: torch.device) -> Callable[[], tuple[Tensor, ...]]:
    """Makes new, contiguous results."""
    if device.type == "cpu":
        layouts = [(tuple(shape), contiguous_strides(shape), dtype) for shape, dtype in specs]
        makers = [functools.partial(private.empty_on_cpu, *layout) for layout in layouts]
    else:
        # A plan keeps no device memory: one made under torch.compile's CUDA graphs would pin their pool.
        makers = [functools.partial(torch.empty, shape, dtype=dtype, device=device) for shape, dtype in specs]
    if len(makers) == 1:
        (only,) = makers
        return lambda: (only(),)
    return lambda: tuple([make() for make in makers])


def direct_run(
    kernel: native.Kernel, inputs_of: Callable[[Any], Sequence[Any]], a: Any, allocate: Callable[[], Any]
) -> Run | None:
    """Calls the CPU kernel straight away, if it takes tensors of this signature as they are."""
    if not kernel.takes_directly(a[0]):
        return None
    # Aliases tell the arguments apart where one tensor was given twice.
    aliases = a._make(x.detach() if isinstance(x, Tensor) else x for x in a)
    places, inputs = {id(x): i for i, x in enumerate(aliases)}, tuple(inputs_of(aliases))
    if any(isinstance(x, Tensor) and id(x) not in places for x in inputs):
        return None
    options = tuple(None if isinstance(x, Tensor) else x for x in inputs)
    pick = operator.itemgetter(
        *(places[id(x)] if isinstance(x, Tensor) else len(a) + i for i, x in enumerate(inputs))
    )
    function, threads = getattr(native.cpu_module(), kernel.name), torch.get_num_threads

    def run(arguments: tuple[Any, ...]) -> Any:
        results = allocate()
        function(threads(), native.HOST, 0, *pick(arguments + options), *results)
        return results

    return run
