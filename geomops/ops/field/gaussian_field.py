"""A weighted sum of anisotropic Gaussians."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.broadcasting import broadcast_batches
from geomops._runtime.checks import check_exact, check_floating, check_shape
from geomops._runtime.dtypes import accumulation_dtype, at_least_float32
from geomops._runtime.indices import INDEX_LIMIT
from geomops._runtime.layout import as_contiguous, contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.point_queries import as_points, same_precision
from geomops.reference.field.gaussian_field import gaussian_field as reference

_KERNELS = ("gaussian_field", "gaussian_field_backward", "gaussian_field_backward_backward")


class _Arguments(NamedTuple):
    points: Tensor
    means: Tensor
    shapes: Tensor  # Covariances, or scales in the shape of the means.
    rotations: Tensor | None
    weights: Tensor | None
    cull: bool


def _are_scales(a: _Arguments) -> bool:
    return a.shapes.dim() == a.means.dim()


def _run_pass(derivative: int, a: _Arguments, intermediates: Tensors, *rest: Tensor | None) -> None:
    """The forward pass writes the intermediates, and the others read them."""
    cutoffs, order = intermediates
    inputs = *contiguous(a.points, a.means, a.shapes, a.rotations, a.weights), cutoffs, order
    if a.points.is_cuda:
        size = native.run_cuda("gaussian_field_scratch_bytes", a.points, a.means.shape[-2], order, derivative)
        native.run_cuda(_KERNELS[derivative], *inputs, a.points.new_empty(size, dtype=torch.uint8), *rest)
    else:
        native.run_cpu(_KERNELS[derivative], *inputs, None, *rest)


class _GaussianField(Op[_Arguments]):
    name = "gaussian_field"
    Arguments = _Arguments
    # For culling: how far each point looks, and how a GPU sorted the points and then the Gaussians.
    intermediates = ("cutoffs", "order")
    differentiable = batched = ("points", "means", "shapes", "rotations", "weights")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        dtype = accumulation_dtype(a.points.dtype)
        check_exact("points", a.points, dtype, ..., "P", "D")
        *batch, point_count, ndim = a.points.shape
        check_exact("means", a.means, dtype, *batch, "G", ndim)
        count = a.means.shape[-2]
        if ndim not in (2, 3) or max(point_count, count) > INDEX_LIMIT:
            raise ValueError(
                f"points and means must be 2D or 3D, and under 2³¹ per item; got {tuple(a.points.shape)}"
            )
        check_exact("shapes", a.shapes, dtype, *a.means.shape, *[ndim] * (not _are_scales(a)))
        check_exact("rotations", a.rotations, dtype, *batch, count, *((4,) if ndim == 3 else ()))
        check_exact("weights", a.weights, dtype, *batch, count)
        if a.rotations is not None and not _are_scales(a):
            raise ValueError("rotations go with shapes that are scales, not covariances")
        note_sizes = (point_count, point_count + count) if a.cull else (0, 0)
        return ((a.points.shape[:-1], dtype), *[((*batch, size), torch.int32) for size in note_sizes])

    def forward(self, a: _Arguments, results: Tensors) -> None:
        _run_pass(0, a, results[1:], results[0])

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        found = self.new_gradients(a, needs)
        _run_pass(1, a, contiguous(*results[1:]), as_contiguous(gradients[0]), *found)
        return found

    def second_backward(
        self, a: _Arguments, results: Tensors, gradients: Tensors, directions: Tensors, needs: Sequence[bool]
    ) -> Tensors:
        by_upstream = self.new_gradient("upstream", gradients[0]) if needs[-1] else None
        found = *self.new_gradients(a, needs[:-1]), by_upstream
        _run_pass(2, a, contiguous(*results[1:]), *contiguous(gradients[0], *directions), *found)
        return found

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        scales, covariances = (a.shapes, None) if _are_scales(a) else (None, a.shapes)
        shape = {"covariances": covariances, "scales": scales, "rotations": a.rotations}
        return (reference(a.points, a.means, **shape, weights=a.weights, cull=False),)


_gaussian_field = _GaussianField()


def gaussian_field(
    points: Tensor,
    means: Tensor,
    *,
    covariances: Tensor | None = None,
    scales: Tensor | None = None,
    rotations: Tensor | None = None,
    weights: Tensor | None = None,
    cull: bool = True,
) -> Tensor:
    """Σ weight · exp(-½ (x - mean)ᵀ Σ⁻¹ (x - mean)) at each point, where Σ = R diag(scales²) Rᵀ or is given.

    Args:
        points: (..., P, D), for D of 2 or 3. All batch shapes broadcast.
        means, scales: (..., G, D).
        covariances: (..., G, D, D), in place of scales and rotations.
        rotations: wxyz quaternions (..., G, 4) of any length, or counter-clockwise angles (..., G) in 2D.
        weights: (..., G); ones by default.
        cull: at each point, leave out Gaussians whose whole sum is lost in the rounding of its value.

    Returns:
        (..., P), in at least float32.
    """
    if (covariances is None) == (scales is None) or (scales is None and rotations is not None):
        raise TypeError("gaussian_field takes either covariances, or scales with optional rotations")
    check_floating("means", means)
    if means.dim() < 2 or means.size(-1) not in (2, 3):
        raise ValueError(f"means must have shape (..., G, 2) or (..., G, 3), got {tuple(means.shape)}")
    *own_batch, count, ndim = means.shape
    points, means = as_points(points, ndim, "means", means), at_least_float32(means)
    batches = {"means": own_batch} if own_batch else {}

    def checked(name: str, tensor: Any, *sizes: int) -> Tensor:
        tensor = same_precision(name, tensor, "means", means)
        if tensor.device != means.device:
            raise ValueError(f"{name} is on {tensor.device}, but means is on {means.device}")
        if tensor.shape != (count, *sizes):
            check_shape(name, tensor, ..., count, *sizes)
            batches[name] = list(tensor.shape[: -1 - len(sizes)])
        return tensor

    shape_sizes, rotation_sizes = (ndim, ndim) if scales is None else (ndim,), (4,) if ndim == 3 else ()
    shapes = (
        checked("covariances", covariances, *shape_sizes)
        if scales is None
        else checked("scales", scales, ndim)
    )
    rotations = None if rotations is None else checked("rotations", rotations, *rotation_sizes)
    weights = None if weights is None else checked("weights", weights)
    if not batches:
        flat = points if points.dim() == 2 else points.reshape(-1, ndim)
        values = _gaussian_field(flat, means, shapes, rotations, weights, bool(cull))[0]
        return values if points.dim() == 2 else values.view(points.shape[:-1])
    batch = broadcast_batches(points=points.shape[:-2], gaussians=broadcast_batches(**batches))
    gaussians = (
        means.expand(*batch, count, ndim),
        shapes.expand(*batch, count, *shape_sizes),
        None if rotations is None else rotations.expand(*batch, count, *rotation_sizes),
        None if weights is None else weights.expand(*batch, count),
    )
    return _gaussian_field(points.expand(*batch, -1, -1), *gaussians, bool(cull))[0]
