"""The rotation nearest to a matrix, for as-rigid-as-possible steps."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact
from geomops._runtime.dtypes import accumulation_dtype, at_least_float32
from geomops._runtime.layout import as_contiguous, contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.sparse import ROTATION_STEPS
from geomops.reference.sparse.nearest_rotation import formula


class _Arguments(NamedTuple):
    matrices: Tensor


class _NearestRotation(Op[_Arguments]):
    name = "nearest_rotation"
    Arguments = _Arguments
    kernel = native.Kernel(name)
    differentiable = batched = ("matrices",)

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_exact("matrices", a.matrices, accumulation_dtype(a.matrices.dtype), ..., 3, 3)
        return ((a.matrices.shape, a.matrices.dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return as_contiguous(a.matrices), ROTATION_STEPS

    def backward_reads_outputs(self, a: _Arguments) -> bool:
        return True

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (rotations,), (upstream,) = results, gradients
        by_matrices = self.new_gradient("matrices", a.matrices)
        native.run_native(
            "nearest_rotation_backward", *contiguous(a.matrices, rotations, upstream), by_matrices
        )
        return (by_matrices,)

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (formula(a.matrices),)


_nearest_rotation = _NearestRotation()


def nearest_rotation(matrices: Tensor) -> Tensor:
    """The rotation R with the largest trace(Rᵀ S), for each S of (..., 3, 3)."""
    (rotations,) = _nearest_rotation(at_least_float32(matrices))
    return rotations
