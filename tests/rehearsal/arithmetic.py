"""Makes Triton's interpreter compute as a card does: in bfloat16, in TF32, and with NaN in `max` and `min`."""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle


def _widened(handle):
    """The interpreter stores bfloat16 as uint16, and would compute with those integers."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrowed(handle):
    """Rounds to the nearest bfloat16, and a tie to the even one."""
    values = handle.data.astype(np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16), tl.bfloat16)


def _as_tf32(handle):
    """Tensor cores drop the 13 lowest bits."""
    return TensorHandle((handle.data.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32), tl.float32)


# Each of the rest replaces the method of its name in InterpreterBuilder, and gets the original first.


def cast_impl(original, builder, source, dtype):
    if dtype.scalar == tl.bfloat16:
        return _narrowed(_widened(source))
    return original(builder, _widened(source), dtype)


def binary_op(original, builder, left, right, operation):
    result = original(builder, _widened(left), _widened(right), operation)
    return _narrowed(result) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result


def unary_op(original, builder, operand, operation):
    result = original(builder, _widened(operand), operation)
    return _narrowed(result) if operand.dtype.scalar == tl.bfloat16 else result


def create_dot(original, builder, left, right, addend, precision, *rest):
    if precision.name == "TF32" and left.dtype.scalar == tl.float32:
        left, right = _as_tf32(left), _as_tf32(right)
    return original(builder, _widened(left), _widened(right), addend, precision, *rest)


# Triton 3.6 returns NaN from these two.
def create_maxnumf(original, builder, left, right):
    return builder.binary_op(left, right, np.fmax)


def create_minnumf(original, builder, left, right):
    return builder.binary_op(left, right, np.fmin)


REPLACEMENTS = cast_impl, binary_op, unary_op, create_dot, create_maxnumf, create_minnumf
