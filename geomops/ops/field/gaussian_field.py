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
from geomops.common.gaussians import check_shape_options
from geomops.common.point_queries import as_points, same_precision
from geomops.reference.field.gaussian_field import gaussian_field as reference

_KERNELS_BY_DERIVATIVE = ("gaussian_field", "gaussian_field_backward", "gaussian_field_backward_backward")


class _Arguments(NamedTuple):
    points: Tensor
    means: Tensor
    shapes: Tensor  # Covariances, or scales in the shape of the means.
    rotations: Tensor | None
    weights: Tensor | None
    cull: bool


def _are_scales(a: _Arguments) -> bool:
    return a.shapes.dim() == a.means.dim()


def _run_pass(derivative: int, a: _Arguments, cutoffs: Tensor, order: Tensor, *arrays: Tensor | None) -> None:
    """The forward pass writes `cutoffs` and `order`, and the others read them. `arrays` end the kernel's call."""
    kernel = _KERNELS_BY_DERIVATIVE[derivative]
    inputs = contiguous(a.points, a.means, a.shapes, a.rotations, a.weights, cutoffs, order)
    scratch = None
    if a.points.is_cuda:
        size = native.run_cuda(
            "gaussian_field_scratch_bytes", a.points, a.means.shape[-2], order.contiguous(), derivative
        )
        scratch = a.points.new_empty(size, dtype=torch.uint8)
    native.run_native(kernel, *inputs, scratch, *arrays)


class _GaussianField(Op[_Arguments]):
    name = "gaussian_field"
    Arguments = _Arguments
    # Culling saves each point's cutoff, and the order in which a GPU sorted the points and the Gaussians.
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
        cutoff_count, order_count = (point_count, point_count + count) if a.cull else (0, 0)
        return (
            (a.points.shape[:-1], dtype),
            ((*batch, cutoff_count), torch.int32),
            ((*batch, order_count), torch.int32),
        )

    def forward(self, a: _Arguments, results: Tensors) -> None:
        values, cutoffs, order = results
        _run_pass(0, a, cutoffs, order, values)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (_, cutoffs, order), (upstream,) = results, gradients
        found = self.new_gradients(a, needs)
        _run_pass(1, a, cutoffs, order, as_contiguous(upstream), *found)
        return found

    def second_backward(
        self, a: _Arguments, results: Tensors, gradients: Tensors, directions: Tensors, needs: Sequence[bool]
    ) -> Tensors:
        (_, cutoffs, order), (upstream,), (*needs_inputs, needs_upstream) = results, gradients, needs
        by_upstream = self.new_gradient("upstream", upstream) if needs_upstream else None
        found = *self.new_gradients(a, needs_inputs), by_upstream
        _run_pass(2, a, cutoffs, order, *contiguous(upstream, *directions), *found)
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

    The Gaussians are not normalised: each has its weight as its peak. First and second derivatives reach every
    input, and make no points × Gaussians tensor.

    Args:
        points: (..., P, D), for D of 2 or 3. All batch shapes broadcast.
        means: (..., G, D).
        covariances: (..., G, D, D), positive definite, in place of scales and rotations.
        scales: (..., G, D), the standard deviations along each Gaussian's own axes.
        rotations: R as wxyz quaternions (..., G, 4) of any length, or counter-clockwise angles (..., G) in 2D.
        weights: (..., G); ones by default.
        cull: at each point, leave out Gaussians whose whole sum is lost in the rounding of its value.

    Returns:
        (..., P), in at least float32.

    Example:
        >>> points, means = torch.tensor([[0.0, 0.0], [2.0, 0.0]]), torch.zeros(1, 2)
        >>> geomops.gaussian_field(points, means, scales=torch.tensor([[2.0, 0.5]]))
        tensor([1.0000, 0.6065])
    """
    check_shape_options(covariances, scales, rotations)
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
        # Comparing shapes of unequal rank would tie a dynamic batch to the count.
        if tensor.dim() != 1 + len(sizes) or tensor.shape != (count, *sizes):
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
        values, _, _ = _gaussian_field(flat, means, shapes, rotations, weights, bool(cull))
        return values if points.dim() == 2 else values.view(points.shape[:-1])
    batch = broadcast_batches(points=points.shape[:-2], gaussians=broadcast_batches(**batches))
    gaussians = (
        means.expand(*batch, count, ndim),
        shapes.expand(*batch, count, *shape_sizes),
        None if rotations is None else rotations.expand(*batch, count, *rotation_sizes),
        None if weights is None else weights.expand(*batch, count),
    )
    values, _, _ = _gaussian_field(points.expand(*batch, -1, -1), *gaussians, bool(cull))
    return values
