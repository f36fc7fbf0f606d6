"""What the heatmap ops share with their references: the result type, the arguments and their checks.

Each `*_arguments` function turns a public call into the op's arguments. Each `check_*` function checks those,
which an op does only for a call unlike any before, and also when it is called through `torch.ops`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from geomops._runtime.argument_blocks import Block, named_tuple
from geomops._runtime.broadcasting import expand_to
from geomops._runtime.checks import check_exact, check_floating, check_option, check_shape
from geomops._runtime.dtypes import accumulation_dtype, as_dtype
from geomops._runtime.layout import scalar_to
from geomops.prepared.coordinates import CONVENTIONS, flatten_coords
from geomops.prepared.grid import Grid

DIVERGENCES = ("js", "kl", "mse")  # Kernels take an index into this.
_EITHER = "heatmap_divergence takes either centers, sigma and coords, or target and ndim"


class HeatmapMoments(NamedTuple):
    """The statistics of p = softmax(beta * logits), for each map.

    Attributes:
        mean: (..., ndim), the expected position in the units of `coords`, as from `soft_argmax`.
        covariance: (..., ndim, ndim), of the position, in those units squared.
        peak: (...), the largest probability.
        logsumexp: (...), log Σ exp(beta * logits).
    """

    mean: Tensor
    covariance: Tensor
    peak: Tensor
    logsumexp: Tensor


@named_tuple
class Heatmaps(Block):
    """The arguments with which every heatmap op begins."""

    logits: Tensor
    ndim: int
    betas: Tensor | None  # One per map, in place of `beta`.
    beta: float
    coords: str  # A convention, or "grid".
    grid: list[float]  # For "grid", the scale and offset of each axis.


@named_tuple
class SoftArgmaxArguments(Heatmaps):
    from_logits: bool
    debias: bool
    window: int  # 0 for none.


@named_tuple
class DivergenceArguments(Heatmaps):
    centers: Tensor | None
    sigma: Tensor | None
    target: Tensor | None
    kind: str


@named_tuple
class ConfidenceArguments(Heatmaps):
    positions: Tensor
    radius: Tensor


def _check_logits(logits: Tensor, ndim: int) -> None:
    check_floating("logits", logits)
    if not isinstance(ndim, int) or not 1 <= ndim <= 3:
        raise ValueError(f"ndim must be 1, 2 or 3, got {ndim!r}")
    shape = logits.shape
    if len(shape) < ndim:
        raise ValueError(f"logits must have at least ndim={ndim} dimensions, got shape {tuple(shape)}")
    if logits.numel() == 0 and any(n == 0 for n in shape[-ndim:]):
        raise ValueError(f"logits must not hold empty maps, got shape {tuple(shape)} with ndim={ndim}")


def _per_map(name: str, value: float | Tensor, logits: Tensor, ndim: int, *trailing: int) -> Tensor:
    """The value broadcast over the maps, in the dtype that they are computed in."""
    dtype = accumulation_dtype(logits.dtype)
    if not isinstance(value, Tensor):
        value = logits.new_full((), value, dtype=dtype)
    else:
        check_floating(name, value)
        if value.dim() == 0 and value.is_cpu:
            value = scalar_to(value, logits.device)
    return expand_to(name, as_dtype(value, dtype), (*logits.shape[:-ndim], *trailing))


def _coordinate_count(name: str, points: Tensor, ndim: int | None = None) -> int:
    check_floating(name, points)
    check_shape(name, points, ..., "ndim" if ndim is None else ndim)
    count = int(points.shape[-1])
    if not 1 <= count <= 3:
        raise ValueError(
            f"{name} must have 1, 2 or 3 coordinates on its last axis, got {tuple(points.shape)}"
        )
    return count


def heatmap_arguments(logits: Tensor, ndim: int, beta: float | Tensor, coords: str | Grid) -> Heatmaps:
    _check_logits(logits, ndim)
    name, grid = (coords, ()) if coords in CONVENTIONS else flatten_coords(coords, logits.shape[-ndim:])
    if isinstance(beta, Tensor):
        return Heatmaps(logits, ndim, _per_map("beta", beta, logits, ndim), 1.0, name, grid)
    return Heatmaps(logits, ndim, None, float(beta), name, grid)


def batch_and_dtype(a: Heatmaps) -> tuple[torch.Size, torch.dtype]:
    """The shape and dtype of a result that has one number per map."""
    return a.logits.shape[: -a.ndim], accumulation_dtype(a.logits.dtype)


def check_heatmaps(a: Heatmaps) -> None:
    _check_logits(a.logits, a.ndim)
    if a.coords != "grid" or len(a.grid) != 2 * a.ndim:
        check_option("coords", a.coords, CONVENTIONS)
    if not -math.inf < a.beta < math.inf:
        raise ValueError(f"beta must be finite, got {a.beta}")
    batch, dtype = batch_and_dtype(a)
    check_exact("betas", a.betas, dtype, *batch)


def _check_window(window: int) -> None:
    if not isinstance(window, int) or window < 1 or window % 2 == 0:
        raise ValueError(f"window must be a positive odd integer, got {window!r}")


def soft_argmax_arguments(
    maps: Heatmaps, from_logits: bool, debias: bool, window: int | None
) -> SoftArgmaxArguments:
    if window is not None:
        _check_window(window)
    return SoftArgmaxArguments(*maps, bool(from_logits), bool(debias), window or 0)


def check_soft_argmax(a: SoftArgmaxArguments) -> None:
    check_heatmaps(a)
    if a.window != 0:
        _check_window(a.window)
    if not a.from_logits and (a.betas is not None or a.beta != 1):
        raise ValueError("beta scales logits, so it cannot be set with from_logits=False")


def _is_computed_in(target: Tensor, dtype: torch.dtype) -> bool:
    check_floating("target", target)
    return accumulation_dtype(target.dtype) == dtype


def divergence_arguments(
    logits: Tensor,
    centers: Tensor | None,
    sigma: float | Tensor | None,
    coords: str | Grid | None,
    kind: str,
    beta: float | Tensor,
    target: Tensor | None,
    ndim: int | None,
) -> DivergenceArguments:
    if target is not None:
        if ndim is None or centers is not None or sigma is not None:
            raise TypeError(_EITHER)
        maps = heatmap_arguments(logits, ndim, beta, "pixel")
        dtype = accumulation_dtype(logits.dtype)
        target = target if _is_computed_in(target, dtype) else target.to(dtype)
        return DivergenceArguments(*maps, None, None, expand_to("target", target, logits.shape), kind)
    if centers is None or sigma is None or coords is None:
        raise TypeError(_EITHER)
    ndim = _coordinate_count("centers", centers, ndim)
    maps = heatmap_arguments(logits, ndim, beta, coords)
    if not isinstance(sigma, Tensor) and not 0 < sigma < math.inf:
        raise ValueError(f"sigma must be positive and finite, got {sigma}")
    centers, sigma = _per_map("centers", centers, logits, ndim, ndim), _per_map("sigma", sigma, logits, ndim)
    return DivergenceArguments(*maps, centers, sigma, None, kind)


def check_divergence(a: DivergenceArguments) -> None:
    check_heatmaps(a)
    check_option("kind", a.kind, DIVERGENCES)
    if not (a.centers is None) == (a.sigma is None) == (a.target is not None):
        raise TypeError(_EITHER)
    batch, dtype = batch_and_dtype(a)
    check_exact("centers", a.centers, dtype, *batch, a.ndim)
    check_exact("sigma", a.sigma, dtype, *batch)
    if a.target is not None:
        stored = a.target.dtype if _is_computed_in(a.target, dtype) else dtype
        check_exact("target", a.target, stored, *a.logits.shape)


def confidence_arguments(
    logits: Tensor, positions: Tensor, radius: float | Tensor, coords: str | Grid, beta: float | Tensor
) -> ConfidenceArguments:
    ndim = _coordinate_count("positions", positions)
    maps = heatmap_arguments(logits, ndim, beta, coords)
    if not isinstance(radius, Tensor) and not radius >= 0:
        raise ValueError(f"radius must be zero or more, got {radius}")
    return ConfidenceArguments(
        *maps, _per_map("positions", positions, logits, ndim, ndim), _per_map("radius", radius, logits, ndim)
    )


def check_confidence(a: ConfidenceArguments) -> None:
    check_heatmaps(a)
    batch, dtype = batch_and_dtype(a)
    check_exact("positions", a.positions, dtype, *batch, a.ndim)
    check_exact("radius", a.radius, dtype, *batch)
