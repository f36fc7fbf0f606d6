"""A weighted sum of anisotropic Gaussians."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import native
from .._runtime.checks import (
    INDEX_LIMIT,
    accumulation_dtype,
    at_least_float32,
    broadcast_batches,
    check_exact,
    check_floating,
    check_shape,
)
from .._runtime.layout import contiguous, packed
from .._runtime.op import Op, Spec, Tensors
from ..reference.gaussian_field import factors_of, formula
from .point_queries import as_points, same_precision


class _Arguments(NamedTuple):
    points: Tensor
    means: Tensor
    factors: Tensor  # Matrices A with Σ⁻¹ = AᵀA, or scales in the shape of the means.
    weights: Tensor | None
    cull: bool


class _GaussianField(Op[_Arguments]):
    name = "gaussian_field"
    Arguments = _Arguments
    kernel = native.Kernel(name, family=name)
    differentiable = batched = ("points", "means", "factors", "weights")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        dtype = accumulation_dtype(a.points.dtype)
        check_exact("points", a.points, dtype, ..., "P", "D")
        *batch, count, ndim = a.points.shape
        check_exact("means", a.means, dtype, *batch, "G", ndim)
        if ndim not in (2, 3) or max(count, a.means.shape[-2]) > INDEX_LIMIT:
            raise ValueError(
                f"points and means must be 2D or 3D, and under 2³¹ per item; got {tuple(a.points.shape)}"
            )
        check_exact("factors", a.factors, dtype, *a.means.shape, *[ndim] * (a.factors.dim() != a.means.dim()))
        check_exact("weights", a.weights, dtype, *a.means.shape[:-1])
        return ((a.points.shape[:-1], dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        # Beyond this, all Gaussians together add less than half an ulp of the largest weight.
        cutoff_square = 2 * math.log(2 * max(a.means.shape[-2], 1) / torch.finfo(a.points.dtype).eps)
        return *contiguous(*a[:4]), cutoff_square if a.cull else math.inf

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        found = self.new_gradients(a, needs)
        native.run(self.name, "gaussian_field_backward", *self.kernel_inputs(a), packed(gradients[0]), *found)
        return found

    def formula(self, a: _Arguments, notes: Tensors) -> Tensors:
        factors = torch.diag_embed(1 / a.factors) if a.factors.dim() == a.means.dim() else a.factors
        return (formula(a.points, a.means, factors, a.means.new_ones(1) if a.weights is None else a.weights),)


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
        cull: leave out Gaussians whose whole sum is below the rounding of the largest weight.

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
        if tensor.shape != (count, *sizes):
            check_shape(name, tensor, ..., count, *sizes)
            batches[name] = list(tensor.shape[: -1 - len(sizes)])
        return tensor

    factors = (
        checked("scales", scales, ndim)
        if scales is not None
        else checked("covariances", covariances, ndim, ndim)
    )
    if scales is None:
        factors = factors_of(ndim, factors, None, None)
    elif rotations is not None:
        rotations = checked("rotations", rotations, *[4] * (ndim == 3))
        broadcast_batches(**batches)
        factors = factors_of(ndim, None, factors, rotations)
    weights = None if weights is None else checked("weights", weights)
    if not batches:
        if points.dim() == 2:
            return _gaussian_field(points, means, factors, weights, bool(cull))[0]
        return _gaussian_field(points.reshape(-1, ndim), means, factors, weights, bool(cull))[0].view(
            points.shape[:-1]
        )
    batch = broadcast_batches(points=points.shape[:-2], gaussians=broadcast_batches(**batches))
    matrices = scales is None or rotations is not None
    gaussians = (
        means.expand(*batch, count, ndim),
        factors.expand(*batch, count, *[ndim] * (1 + matrices)),
        None if weights is None else weights.expand(*batch, count),
    )
    return _gaussian_field(points.expand(*batch, -1, -1), *gaussians, bool(cull))[0]
