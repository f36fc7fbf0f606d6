"""Linear blend and dual-quaternion skinning."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from geomops._runtime import native
from geomops._runtime.broadcasting import broadcast_batches
from geomops._runtime.checks import check_exact, check_floating, check_shape
from geomops._runtime.dtypes import accumulation_dtype, at_least_float32
from geomops._runtime.layout import as_contiguous, contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.point_queries import same_precision
from geomops.common.skinning import check_method, dense_weights
from geomops.ops.sparse.sparse_product import check_pattern
from geomops.prepared.sparse_matrix import SparseMatrix
from geomops.reference.skinning.skin import formula

from .convert_joints import convert_joints

_TILE_VERTICES, _TILE_ITEMS = 128, 2  # A CUDA block takes so many at once; see csrc/skinning/skin/tile.h.
_BLOCKS = 1024  # So many blocks fill a GPU.


class _Arguments(NamedTuple):
    vertices: Tensor
    poses: Tensor  # (..., J, 4, 4) matrices or (..., J, 2, 4) dual quaternions
    weights: Tensor | None  # (V, J), or None where the next three hold the weights as compressed rows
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
        check_exact("poses", a.poses, dtype, *batch, "J", 2 if a.poses.shape[-2:] == (2, 4) else 4, 4)
        if not 0 < a.poses.shape[-3] < 2**24:
            raise ValueError(f"there must be 1 to 2²⁴ joints, got poses of shape {tuple(a.poses.shape)}")
        check_exact("weights", a.weights, dtype, count, a.poses.shape[-3])
        if any((part is None) == (a.weights is None) for part in (a.starts, a.columns, a.values)):
            raise TypeError("skin takes either weights, or starts, columns and values")
        if a.starts is not None and a.columns is not None:
            check_pattern("", a.starts, a.columns, count)
            check_exact("values", a.values, dtype, a.columns.shape[0])
        return ((a.vertices.shape, dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        vertices = a.vertices
        if vertices.dim() != 3:
            vertices = vertices.reshape(math.prod(vertices.shape[:-2]), *vertices.shape[-2:])
        if vertices.stride()[1:] != (3, 1):
            vertices = as_contiguous(vertices)  # Vertices that were only expanded stay shared.
        weights = a.values if a.weights is None else a.weights
        return vertices, *contiguous(a.poses, weights, a.starts, a.columns)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        by_vertices, by_poses, by_weights = self.new_gradients(a, needs)
        scratch = _partial_sums(a.vertices, by_poses, by_weights) if a.vertices.is_cuda else (None, None)
        found = by_vertices, by_poses, by_weights
        native.run_native("skin_backward", *self.kernel_inputs(a), *contiguous(*gradients), *found, *scratch)
        return found

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        weights = a.weights
        if weights is None:
            assert a.starts is not None and a.columns is not None and a.values is not None
            weights = dense_weights(a.starts, a.columns, a.values, a.poses.shape[-3])
        return (formula(a.vertices, a.poses, weights),)


def _partial_sums(vertices: Tensor, by_poses: Tensor | None, by_weights: Tensor | None) -> Tensors:
    """Room for partial sums on a GPU: the poses' over parts of the vertices, and the weights' over the batch."""
    items, count = math.prod(vertices.shape[:-2]), vertices.shape[-2]
    tiles, groups = -(-count // _TILE_VERTICES) or 1, -(-items // _TILE_ITEMS) or 1
    vertex_parts = min(tiles, -(-_BLOCKS // groups) if by_weights is None else _BLOCKS)
    item_parts = min(groups, -(-_BLOCKS // tiles))
    return (
        None if by_poses is None else vertices.new_empty((vertex_parts, by_poses.numel())),
        None if by_weights is None else vertices.new_empty((item_parts, by_weights.numel())),
    )


_skin = _Skin()


def skin(
    vertices: Tensor, transforms: Tensor, weights: Tensor | SparseMatrix, *, method: str = "linear"
) -> Tensor:
    """Move each vertex by the weighted blend of its joints' transforms, without storing the blends.

    Args:
        vertices: (..., V, 3), at rest.
        transforms: (..., J, 4, 4), from rest to posed. The last row is not read. The batch shapes broadcast.
        weights: (V, J), dense or a constant SparseMatrix. Rows are used as they are, and should sum to one.
        method: "linear" is Σⱼ wⱼ Tⱼ v. "dual_quaternion" moves v by the normalised Σⱼ wⱼ qⱼ, which keeps volume
            at twisted joints. It needs rigid transforms, and aligns the signs of their dual quaternions qⱼ with
            each vertex's heaviest joint.

    Returns:
        (..., V, 3), in at least float32.

    >>> transforms = torch.eye(4).repeat(2, 1, 1)
    >>> transforms[1, 0, 3] = 4  # The second joint moves along x.
    >>> geomops.skin(torch.ones(1, 3), transforms, torch.tensor([[0.75, 0.25]]))
    tensor([[2., 1., 1.]])
    """
    check_method(method)
    check_floating("vertices", vertices)
    check_shape("vertices", vertices, ..., "V", 3)
    transforms = same_precision("transforms", transforms, "vertices", vertices)
    check_shape("transforms", transforms, ..., "J", 4, 4)
    vertices, sizes = at_least_float32(vertices), (vertices.shape[-2], transforms.shape[-3])
    if not isinstance(weights, SparseMatrix):
        weights = same_precision("weights", weights, "vertices", vertices)
    if weights.shape != sizes:
        raise ValueError(f"weights must have shape (V, J) = {sizes}, got {tuple(weights.shape)}")
    return skin_checked(vertices, transforms, weights, method)


def skin_checked(vertices: Tensor, transforms: Tensor, weights: Tensor | SparseMatrix, method: str) -> Tensor:
    """`skin` of arguments that have the right shapes, and one dtype of at least float32."""
    (poses,) = (transforms,) if method == "linear" else convert_joints(transforms)
    if vertices.shape[:-2] != poses.shape[:-3]:
        batch = broadcast_batches(vertices=vertices.shape[:-2], transforms=poses.shape[:-3])
        vertices, poses = vertices.expand(*batch, -1, 3), poses.expand(*batch, -1, -1, 4)
    if isinstance(weights, SparseMatrix):
        (posed,) = _skin(vertices, poses, None, *weights.rows.arguments(vertices))
    else:
        (posed,) = _skin(vertices, poses, weights, None, None, None)
    return posed
