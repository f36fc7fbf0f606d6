"""Makes Triton's interpreter check each memory access, and behave as hardware where it does not."""

import dataclasses
import inspect

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from . import DeviceFault
from .accesses import Accesses
from .device import begin_launch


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
        name = executor.fn.__name__
        self.accesses = Accesses(begin_launch(name, (arguments, options)))
        self.patched_modules.clear()
        annotations = inspect.get_annotations(executor.fn)  # The interpreter leaves them as strings.
        given = dict(zip(executor.arg_names, arguments, strict=False)) | options
        try:
            original(executor, **{k: _scalar_parameter(x, annotations.get(k)) for k, x in given.items()})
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


def patch_interpreter(patch):
    checks = _Checks()

    def wrap(owner, name):
        original, check = getattr(owner, name), getattr(checks, name)
        patch.setattr(owner, name, lambda *arguments, **options: check(original, *arguments, **options))

    wrap(GridExecutor, "__call__")
    wrap(interpreter, "_patch_lang")
    wrap(InterpreterBuilder, "set_grid_idx")
    for name in "masked_load", "masked_store", "atomic_rmw", "atomic_cas", "barrier":
        wrap(InterpreterBuilder, f"create_{name}")
    # The device's memory is the host's, so nothing needs copying.
    patch.setattr(GridExecutor, "_init_args_hst", lambda _, arguments, options: (arguments, options))
    patch.setattr(GridExecutor, "_restore_args_dev", lambda *_: None)
    # On hardware these two ignore NaN. In Triton 3.6 the interpreter returns it.
    patch.setattr(InterpreterBuilder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax))
    patch.setattr(InterpreterBuilder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin))
    # The interpreter computes an overflow test for each integer operation, and never looks at it.
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
