"""Makes Triton's interpreter check each memory access, and pass arguments as a card does."""

import dataclasses
import functools
import inspect

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from . import DeviceFault, arithmetic
from .accesses import Accesses
from .device import launch


def _scalar_parameter(value, annotation):
    """A float arrives in a kernel as float32, unless its parameter says otherwise."""
    if not isinstance(value, float) or annotation == "tl.constexpr":
        return value
    dtype = tl.float64 if annotation == "tl.float64" else tl.float32
    return tl.tensor(TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def _garbage(pointers):
    """What the masked lanes of a load hold if it has no `other`: NaN, or a wild integer."""
    dtype = pointers.get_element_ty()
    stored = interpreter._get_np_dtype(dtype)
    value = np.nan if stored.kind == "f" else True if stored.kind == "b" else np.iinfo(stored).max
    return TensorHandle(np.full(pointers.data.shape, value, stored), dtype)


def _live(handle, mask):
    return handle.data.ravel() if mask is None else handle.data[mask.data.astype(bool, copy=False)]


def _width(pointers):
    return max(pointers.get_element_ty().primitive_bitwidth // 8, 1)


class _Checks:
    """Replacements for the interpreter's methods. Each gets the original first."""

    def __init__(self):
        self.accesses, self.patched_modules = None, set()

    def __call__(self, original, executor, *arguments, **options):
        given = dict(zip(executor.arg_names, arguments, strict=False)) | options
        launch(executor.fn.__name__, functools.partial(self._run, original, executor), given)

    def _run(self, original, executor, arguments):
        name = executor.fn.__name__
        self.accesses = Accesses(x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor))
        self.patched_modules.clear()
        annotations = inspect.get_annotations(executor.fn)  # The interpreter leaves them as strings.
        try:
            original(executor, **{k: _scalar_parameter(x, annotations.get(k)) for k, x in arguments.items()})
        except interpreter.InterpreterError as error:
            cause = error
            while cause.__cause__:
                cause = cause.__cause__
            if isinstance(cause, DeviceFault):
                raise DeviceFault(f"{name}: {cause}").with_traceback(cause.__traceback__) from None
            raise

    def _patch_lang(self, original, function):
        """The interpreter patches the language again for each inner call, which takes most of its time."""
        languages = tuple(x for x in function.__globals__.values() if x is tl or x is tl.core)
        if languages in self.patched_modules:
            return None
        self.patched_modules.add(languages)
        return original(function)

    def set_grid_idx(self, original, builder, *index):
        self.accesses.start_program()
        original(builder, *index)

    def create_masked_load(self, original, builder, pointers, mask, other, *rest, **options):
        self.accesses.load(_live(pointers, mask), _width(pointers))
        other = _garbage(pointers) if other is None else other
        return original(builder, pointers, mask, other, *rest, **options)

    def create_masked_store(self, original, builder, pointers, values, mask, *rest):
        self.accesses.store(_live(pointers, mask), _width(pointers), _live(values, mask))
        return original(builder, pointers, values, mask, *rest)

    def create_atomic_rmw(self, original, builder, operation, pointers, values, mask, order, scope):
        self.accesses.atomic(_live(pointers, mask), _width(pointers), order.name)
        return original(builder, operation, pointers, values, mask, order, scope)

    def create_atomic_cas(self, original, builder, pointers, expected, values, order, scope):
        self.accesses.atomic(_live(pointers, None), _width(pointers), order.name)
        return original(builder, pointers, expected, values, order, scope)

    def create_barrier(self, original, builder):
        self.accesses.barrier()


def _bound(replacement, original):
    return lambda *arguments, **options: replacement(original, *arguments, **options)


def patch_interpreter(patch):
    def replace(owner, *replacements):
        for replacement in replacements:
            patch.setattr(
                owner, replacement.__name__, _bound(replacement, getattr(owner, replacement.__name__))
            )

    checks = _Checks()
    replace(GridExecutor, checks.__call__)
    replace(interpreter, checks._patch_lang)
    replace(InterpreterBuilder, checks.set_grid_idx, checks.create_masked_load, checks.create_masked_store)
    replace(InterpreterBuilder, checks.create_atomic_rmw, checks.create_atomic_cas, checks.create_barrier)
    replace(InterpreterBuilder, *arithmetic.REPLACEMENTS)
    # The device's memory is the host's, so nothing needs copying.
    patch.setattr(GridExecutor, "_init_args_hst", lambda _, arguments, options: (arguments, options))
    patch.setattr(GridExecutor, "_restore_args_dev", lambda *_: None)
    # The interpreter computes an overflow test for each integer operation, and never looks at it.
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
