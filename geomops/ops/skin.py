"""Linear blend and dual-quaternion skinning."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._runtime import native
from .._runtime.checks import (
    accumulation_dtype,
    at_least_float32,
    broadcast_batches,
    check_exact,
    check_floating,
    check_option,
    check_shape,
)
from .._runtime.layout import contiguous, packed
from .._runtime.op import Op, Spec, Tensors
from ..prepared.sparse_matrix import SparseMatrix
from ..reference.skin import dense_weights, formula
from .kinematics import convert_joints
from .point_queries import same_precision
from .sparse_product import check_pattern

_VERTICES_PER_PART = 128  # On CUDA, how many vertices one thread sums a pose's gradient over.


class _Arguments(NamedTuple):
    vertices: Tensor
    poses: Tensor  # (..., J, 16) matrices or (..., J, 8) dual quaternions.
    weights: Tensor | None  # Dense; or else the three arrays of sparse rows.
    starts: Tensor | None
    columns: Tensor | None
    values: Tensor | None


class _Skin(Op[_Arguments]):
    name = "skin"
    Arguments = _Arguments
    kernel = native.Kernel(name)
    differentiable = ("vertices", "poses", "weights")
    batched = ("vertices", "poses")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        dtype = accumulation_dtype(a.vertices.dtype)
        check_exact("vertices", a.vertices, dtype, ..., "V", 3)
        *batch, count, _ = a.vertices.shape
        check_exact("poses", a.poses, dtype, *batch, "J", 8 if a.poses.shape[-1:] == (8,) else 16)
        if not 0 < a.poses.shape[-2] < 2**24:
            raise ValueError(f"there must be 1 to 2²⁴ joints, got poses of shape {tuple(a.poses.shape)}")
        check_exact("weights", a.weights, dtype, count, a.poses.shape[-2])
        if any((part is None) == (a.weights is None) for part in a[3:]):
            raise TypeError("skin takes either weights, or starts, columns and values")
        if a.starts is not None and a.columns is not None:
            check_pattern("", a.starts, a.columns, count)
            check_exact("values", a.values, dtype, a.columns.shape[0])
        return ((a.vertices.shape, dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        vertices, poses = (
            x if x.dim() == 3 else x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]) for x in a[:2]
        )
        if vertices.stride()[1:] != (3, 1):
            vertices = packed(vertices)  # Vertices that were only expanded stay shared.
        return vertices, *contiguous(poses, a.values if a.weights is None else a.weights, a.starts, a.columns)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        by_vertices, _, by_weights = self.new_gradients(a, (needs[0], False, needs[2]))
        count = -(-a.vertices.shape[-2] // _VERTICES_PER_PART) if native.on_gpu(a.vertices) else 1
        parts = a.poses.new_empty((count, *a.poses.shape)) if needs[1] else None
        native.run_native(
            "skin_backward",
            *self.kernel_inputs(a),
            gradients[0].contiguous(),
            by_vertices,
            parts,
            by_weights,
        )
        return by_vertices, None if parts is None else parts.sum(0) if count != 1 else parts[0], by_weights

    def formula(self, a: _Arguments, notes: Tensors) -> Tensors:
        weights = dense_weights(*a[3:], a.poses.shape[-2]) if a.weights is None else a.weights  # type: ignore[arg-type]
        return (formula(a.vertices, a.poses, weights),)


_skin = _Skin()


def skin(
    vertices: Tensor, transforms: Tensor, weights: Tensor | SparseMatrix, *, method: str = "linear"
) -> Tensor:
    """Move each vertex by the weighted blend of its joints' transforms.

    Args:
        vertices: (..., V, 3), at rest.
        transforms: (..., J, 4, 4), from rest to posed. The last row is not read. The batch shapes broadcast.
        weights: (V, J), dense or a constant SparseMatrix. Rows are used as they are, and should sum to one.
        method: "linear", or "dual_quaternion", which keeps volume at twisted joints. That one needs rigid
            transforms, and aligns their signs with each vertex's heaviest joint.

    Returns:
        (..., V, 3), in at least float32.
    """
    check_option("method", method, ("linear", "dual_quaternion"))
    check_floating("vertices", vertices)
    check_shape("vertices", vertices, ..., "V", 3)
    transforms = same_precision("transforms", transforms, "vertices", vertices)
    check_shape("transforms", transforms, ..., "J", 4, 4)
    vertices, poses = at_least_float32(vertices), transforms.flatten(-2)
    if isinstance(weights, SparseMatrix):
        rows: tuple[Any, ...] = None, *weights.rows.arguments(vertices)
    else:
        rows = same_precision("weights", weights, "vertices", vertices), None, None, None
    if tuple(weights.shape) != (vertices.shape[-2], poses.shape[-2]):
        raise ValueError(
            f"weights must have shape (V, J) = {vertices.shape[-2], poses.shape[-2]}, got {tuple(weights.shape)}"
        )
    if method == "dual_quaternion":
        poses = convert_joints(poses)[0]
    if vertices.shape[:-2] != poses.shape[:-2]:
        batch = broadcast_batches(vertices=vertices.shape[:-2], transforms=poses.shape[:-2])
        vertices, poses = vertices.expand(*batch, -1, 3), poses.expand(*batch, -1, -1)
    return _skin(vertices, poses, *rows)[0]
