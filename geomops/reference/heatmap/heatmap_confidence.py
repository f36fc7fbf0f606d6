"""The specification of heatmap_confidence."""

import math

import torch
from torch import Tensor

from geomops.common.heatmap import ConfidenceArguments, check_confidence, confidence_arguments
from geomops.prepared.grid import Grid

from .common import axis_indices, over_maps, pixel_axes, probabilities


def formula(a: ConfidenceArguments) -> Tensor:
    squared_distance = a.positions.new_zeros(())
    for index, (given, offset, scale) in zip(axis_indices(a), pixel_axes(a, a.positions), strict=True):
        # A position within rounding of a pixel counts as on it, or rounding would decide which of the pixels
        # at exactly the radius are inside.
        pixel = (given - offset) * scale
        rounding = (given.abs() + abs(offset)) * (2 * torch.finfo(given.dtype).eps * abs(scale))
        pixel = torch.where((pixel - pixel.round()).abs() <= rounding, pixel.round(), pixel)
        squared_distance = squared_distance + (index - pixel).square()
    inside = probabilities(a) * (squared_distance <= over_maps(a, a.radius).square())
    # This is NaN for a position or radius that means nothing. Otherwise it is zero, as are their derivatives.
    invalid = 0 * a.positions.sum(-1) + 0 * torch.where(a.radius < 0, math.nan, a.radius.clamp_max(1))
    return inside.flatten(-a.ndim).sum(-1) + invalid


def heatmap_confidence(
    logits: Tensor,
    positions: Tensor,
    radius: float | Tensor,
    *,
    coords: str | Grid,
    beta: float | Tensor = 1.0,
) -> Tensor:
    """`geomops.heatmap_confidence` in plain PyTorch."""
    arguments = confidence_arguments(logits, positions, radius, coords, beta)
    check_confidence(arguments)
    return formula(arguments)
