"""A regular lattice of nodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from geomops._runtime import torch_private as private
from geomops._runtime.checks import check_floating
from geomops._runtime.dtypes import accumulation_dtype, as_dtype
from geomops._runtime.indices import as_count
from geomops._runtime.native import run_cpu

_CPU = torch.device("cpu")


def _per_axis(name: str, value: Any) -> list[Any]:
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(f"a Grid is constant, but {name} requires a gradient; detach it")
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else [value]


@dataclass(frozen=True, init=False)
class Grid:
    """Nodes from `lower` to `upper`, both included: values[i, j, k] lies at (x_i, y_j, z_k).

    Each argument has one entry per axis (1 to 3), or is one number for all axes. An axis with a single
    node has equal bounds.
    """

    lower: tuple[float, ...]
    upper: tuple[float, ...]
    shape: tuple[int, ...]
    device: torch.device | None

    def __init__(
        self, lower: Any, upper: Any, shape: Any, *, device: torch.device | str | None = None
    ) -> None:
        given = [_per_axis("lower", lower), _per_axis("upper", upper), _per_axis("shape", shape)]
        lengths = [len(entries) for entries in given]
        ndim = max(lengths)
        if not 1 <= ndim <= 3 or any(length not in (1, ndim) for length in lengths):
            raise ValueError(
                f"lower, upper and shape must have 1 to 3 entries, and equally many; got {lengths}"
            )
        lows, highs, counts = [entries * (ndim // len(entries)) for entries in given]
        object.__setattr__(self, "lower", tuple(float(x) for x in lows))
        object.__setattr__(self, "upper", tuple(float(x) for x in highs))
        object.__setattr__(self, "shape", tuple(as_count("each entry of shape", n, 1) for n in counts))
        object.__setattr__(self, "device", None if device is None else torch.device(device))
        for low, high, count in zip(self.lower, self.upper, self.shape, strict=True):
            if not (0 < high - low < math.inf if count > 1 else high - low == 0):
                raise ValueError(
                    "lower must be finite and below upper (equal on an axis of one node), "
                    f"got lower {self.lower} and upper {self.upper} for shape {self.shape}"
                )

    @classmethod
    def around(cls, points: Tensor, resolution: int, *, padding: float = 0.05) -> "Grid":
        """A cube of `resolution` nodes per axis around (..., ndim) points, padded by a share of their size."""
        check_floating("points", points)
        if points.numel() == 0 or points.dim() < 2:
            raise ValueError(f"points must have a non-empty shape (..., P, ndim), got {tuple(points.shape)}")
        low, high = (bound.cpu().double() for bound in points.detach().flatten(0, -2).aminmax(dim=0))
        half = (high - low).max() * (0.5 + padding)
        return cls((low + high) / 2 - half, (low + high) / 2 + half, resolution, device=points.device)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def spacing(self) -> tuple[float, ...]:
        """The distance between neighbouring nodes; 0 on an axis of one node."""
        return tuple(
            (b - a) / max(n - 1, 1) for a, b, n in zip(self.lower, self.upper, self.shape, strict=True)
        )

    def to(self, device: torch.device | str) -> "Grid":
        """The same grid, whose points are made on `device`."""
        return Grid(self.lower, self.upper, self.shape, device=device)

    def axes(
        self, *, dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> list[Tensor]:
        """The node coordinates along each axis, rounded once from float64."""
        dtype, place = self._format(dtype, device)
        return [_axis(*axis, dtype, place) for axis in zip(self.lower, self.upper, self.shape, strict=True)]

    def points(self, *, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> Tensor:
        """Every node's position, (*shape, ndim)."""
        dtype, place = self._format(dtype, device)
        if _has_kernel(place):
            return _by_kernel(self.shape, self.lower, self.upper, self.shape, dtype)
        return torch.stack(torch.meshgrid(self.axes(dtype=dtype, device=place), indexing="ij"), dim=-1)

    def _format(
        self, dtype: torch.dtype | None, device: torch.device | str | None
    ) -> tuple[torch.dtype, torch.device]:
        return dtype or torch.get_default_dtype(), torch.device(device) if device else self.device or _CPU


def _has_kernel(device: torch.device) -> bool:
    return device == _CPU and private.is_plain_eager()


def _by_kernel(
    leading: Sequence[int],
    lower: Sequence[float],
    upper: Sequence[float],
    shape: Sequence[int],
    dtype: torch.dtype,
    nodes: int | Tensor = 0,
) -> Tensor:
    """(*leading, ndim) positions: of the listed nodes, or of consecutive ones from the given index."""
    points = torch.empty(*leading, len(shape), dtype=accumulation_dtype(dtype), device=_CPU)
    chosen = (0, nodes.contiguous()) if isinstance(nodes, Tensor) else (nodes, None)
    run_cpu("grid_points", points, lower, upper, shape, *chosen)
    return as_dtype(points, dtype)


def _axis(low: float, high: float, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if _has_kernel(device):
        return _by_kernel((count,), (low,), (high,), (count,), dtype).squeeze(1)
    exact_on = _CPU if device.type == "mps" else device  # MPS has no float64.
    index = torch.arange(count, dtype=torch.float64, device=exact_on)
    return (
        (low + (high - low) * index / max(count - 1, 1))
        .masked_fill(index == count - 1, high)
        .to(device, dtype)
    )


class NodePoints:
    """Gives the (N, ndim) positions of nodes, from their indices in the flattened grid."""

    def __init__(self, grid: Grid, dtype: torch.dtype, device: torch.device) -> None:
        self.grid, self.dtype, self.device = grid, dtype, device
        self.axes = None if _has_kernel(device) else grid.axes(dtype=dtype, device=device)

    def __call__(self, nodes: range | Tensor) -> Tensor:
        grid = self.grid
        if self.axes is None:
            chosen = nodes.start if isinstance(nodes, range) else nodes
            return _by_kernel((len(nodes),), grid.lower, grid.upper, grid.shape, self.dtype, chosen)
        rest = (
            torch.arange(nodes.start, nodes.stop, device=self.device) if isinstance(nodes, range) else nodes
        )
        columns = []
        for axis in reversed(self.axes):
            columns.append(axis[rest % axis.shape[0]])
            rest = rest // axis.shape[0]
        return torch.stack(columns[::-1], dim=-1)
