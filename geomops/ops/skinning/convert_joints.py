"""Axis-angle vectors to rotation matrices, and rigid transforms to dual quaternions."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact, check_floating, check_shape
from geomops._runtime.dtypes import accumulation_dtype, at_least_float32
from geomops._runtime.layout import as_contiguous, contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.reference.skinning import convert_joints as reference


class _Arguments(NamedTuple):
    source: Tensor


class _ConvertJoints(Op[_Arguments]):
    """(..., 3) axis-angle vectors to (..., 3, 3) matrices, or rigid (..., 4, 4) to (..., 2, 4) dual quaternions."""

    name = "convert_joints"
    Arguments = _Arguments
    kernel = native.Kernel(name)
    differentiable = batched = ("source",)

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        given, found = ((4, 4), (2, 4)) if a.source.shape[-1:] == (4,) else ((3,), (3, 3))
        check_exact("source", a.source, accumulation_dtype(a.source.dtype), ..., *given)
        return (((*a.source.shape[: -len(given)], *found), a.source.dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return as_contiguous(a.source), None  # With an upstream gradient here, the kernel runs the backward.

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        found = self.new_gradients(a, needs)
        if any(needs):
            self.kernel(contiguous(a.source, *gradients), found)
        return found

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        convert = reference.dual_quaternions if a.source.shape[-1] == 4 else reference.axis_angle_to_matrix
        return (convert(a.source),)


convert_joints = _ConvertJoints()


def axis_angle_to_matrix(axis_angle: Tensor) -> Tensor:
    """Rodrigues' formula: R = I + (sin θ / θ) K + ((1 - cos θ) / θ²) K², where K v = axis_angle × v.

    The values and all derivatives are exact at zero, and keep their digits after many turns.

    Args:
        axis_angle: (..., 3), the axis times the angle θ in radians, counter-clockwise about that axis.

    Returns:
        (..., 3, 3) matrices that act on column vectors, in at least float32.

    >>> quarter_turn = geomops.axis_angle_to_matrix(torch.tensor([0, 0, torch.pi / 2]))
    >>> quarter_turn.round().int().tolist()
    [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
    """
    check_floating("axis_angle", axis_angle)
    check_shape("axis_angle", axis_angle, ..., 3)
    (matrices,) = convert_joints(at_least_float32(axis_angle))
    return matrices
