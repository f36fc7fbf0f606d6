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
    broadcast_batches,
    check_exact,
    check_floating,
    check_shape,
)
from .._runtime.op import Op, Spec, Tensors, contiguous
from ..reference.gaussian_field import factors_of, formula
from .point_queries import as_points, same_precision


class _Arguments(NamedTuple):
    points: Tensor
    means: Tensor
    factors: Tensor  # A, with Σ⁻¹ = AᵀA.
    weights: Tensor
    cull: bool


class _GaussianField(Op[_Arguments]):
    name = "gaussian_field"
    Arguments = _Arguments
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
        check_exact("factors", a.factors, dtype, *a.means.shape, ndim)
        check_exact("weights", a.weights, dtype, *a.means.shape[:-1])
        return ((a.points.shape[:-1], dtype),)

    def _kernel_arguments(self, a: _Arguments) -> tuple[Any, ...]:
        # Beyond this, all Gaussians together add less than half an ulp of the largest weight.
        cutoff_square = 2 * math.log(2 * max(a.means.shape[-2], 1) / torch.finfo(a.points.dtype).eps)
        return *contiguous(*a[:4]), cutoff_square if a.cull else math.inf

    def forward(self, a: _Arguments, results: Tensors) -> None:
        native.run(self.name, "gaussian_field", *self._kernel_arguments(a), *results)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        ndim = a.points.shape[-1]
        by_points = self.new_gradient("points", a.points) if needs[0] else None
        moments = a.means.new_empty((*a.means.shape[:-1], 1 + ndim + ndim * ndim))
        native.run(
            self.name,
            "gaussian_field_backward",
            *self._kernel_arguments(a),
            gradients[0].contiguous(),
            by_points,
            moments,
        )
        total, first, second = moments.split([1, ndim, ndim * ndim], dim=-1)
        weights = a.weights.unsqueeze(-1)
        by_means = (a.factors * (first * weights).unsqueeze(-1)).sum(-2).contiguous() if needs[1] else None
        by_factors = (second * -weights).contiguous().view(a.factors.shape) if needs[2] else None
        return (
            by_points,
            by_means,
            by_factors,
            total[..., 0].clone(memory_format=torch.contiguous_format) if needs[3] else None,
        )

    def formula(self, a: _Arguments, notes: Tensors) -> Tensors:
        return (formula(*a[:4]),)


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
    check_shape("means", means, ..., "G", "D")
    count, ndim = means.shape[-2:]
    if ndim not in (2, 3):
        raise ValueError(f"means must have shape (..., G, 2) or (..., G, 3), got {tuple(means.shape)}")
    points = as_points(points, ndim, "means", means)
    batches = {"means": means.shape[:-2]}

    def checked(name: str, tensor: Tensor | None, *sizes: int) -> Any:
        if tensor is None:
            return None
        tensor = same_precision(name, tensor, "means", means)
        check_shape(name, tensor, ..., count, *sizes)
        batches[name] = tensor.shape[: -1 - len(sizes)]
        return tensor

    shapes = checked("covariances", covariances, ndim, ndim), checked("scales", scales, ndim)
    rotations, weights = (
        checked("rotations", rotations, *([4] if ndim == 3 else [])),
        checked("weights", weights),
    )
    shared = broadcast_batches(**batches)
    batch = broadcast_batches(points=points.shape[:-2], gaussians=shared)
    shape = (*batch, points.shape[-2])
    if not shared:
        points, batch = points.reshape(-1, ndim), ()
    gaussians = (
        means.to(points.dtype).expand(*batch, count, ndim),
        factors_of(ndim, *shapes, rotations).expand(*batch, count, ndim, ndim),
        (points.new_ones(()) if weights is None else weights).expand(*batch, count),
    )
    return _gaussian_field(points.expand(*batch, -1, -1), *gaussians, bool(cull))[0].view(shape)
