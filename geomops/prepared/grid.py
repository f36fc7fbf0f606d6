"""A regular lattice of nodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.checks import check_floating
from geomops._runtime.dtypes import accumulation_dtype, as_dtype
from geomops._runtime.indices import as_count
from geomops._runtime.untraced import fill_constant

_CPU = torch.device("cpu")


def _per_axis(name: str, value: Any) -> list[Any]:
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(f"a Grid is constant, but {name} requires a gradient; detach it")
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else [value]


@dataclass(frozen=True, init=False)
class Grid:
    """A regular lattice with nodes on both bounds: values[i, j, k] lies at (x_i, y_j, z_k).

    Along each axis, x_i = lower + (upper - lower) · i / (n - 1).

    Args:
        lower, upper: the positions of the first and the last node. On an axis of one node they are equal.
        shape: the number of nodes n. Like the bounds, it has one entry for each of 1 to 3 axes, or is one
            number for all of them.
        device: where the grid's points are made unless a call says otherwise. The default is the CPU.

    >>> grid = geomops.Grid(0, (1, 4), (2, 3))
    >>> grid.spacing, grid.points()[1, 1].tolist()
    ((1.0, 2.0), [1.0, 2.0])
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
        """A cube of `resolution` nodes per axis, centred on the box of (..., P, ndim) points, on their device.

        It is larger on each side by `padding` times the box's longest side.

        >>> geomops.Grid.around(torch.tensor([[0.0, 0], [4, 2]]), 7, padding=0.25).lower
        (-1.0, -2.0)
        """
        check_floating("points", points)
        if points.numel() == 0 or points.dim() < 2:
            raise ValueError(f"points must have a non-empty shape (..., P, ndim), got {tuple(points.shape)}")
        low, high = (bound.cpu().double() for bound in points.detach().flatten(0, -2).aminmax(dim=0))
        half = (high - low).max() * (0.5 + padding)
        return cls((low + high) / 2 - half, (low + high) / 2 + half, resolution, device=points.device)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def spacing(self) -> tuple[float, ...]:
        """The distance between neighbouring nodes; 0 on an axis of one node."""
        return tuple(
            (b - a) / max(n - 1, 1) for a, b, n in zip(self.lower, self.upper, self.shape, strict=True)
        )

    def to(self, device: torch.device | str) -> "Grid":
        """The same grid, whose points are made on `device`.

        >>> geomops.Grid(0, 1, (2, 3)).to("meta").points().device
        device(type='meta')
        """
        return Grid(self.lower, self.upper, self.shape, device=device)

    def axes(
        self, *, dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> list[Tensor]:
        """The node coordinates along each axis, rounded once from float64 to `dtype` (torch's default).

        >>> geomops.Grid(0, 1, (2, 3)).axes()
        [tensor([0., 1.]), tensor([0.0000, 0.5000, 1.0000])]
        """
        dtype, place = self._format(dtype, device)
        return [_axis(*axis, dtype, place) for axis in zip(self.lower, self.upper, self.shape, strict=True)]

    def points(self, *, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> Tensor:
        """Every node's position, as (*shape, ndim) of `dtype` (torch's default) on `device` (the grid's).

        >>> geomops.Grid(0, 1, (2, 3)).points().shape
        torch.Size([2, 3, 2])
        """
        dtype, place = self._format(dtype, device)
        if (points := _by_kernel(self.shape, self.lower, self.upper, self.shape, dtype, place)) is not None:
            return points
        return torch.stack(torch.meshgrid(self.axes(dtype=dtype, device=place), indexing="ij"), dim=-1)

    def _format(
        self, dtype: torch.dtype | None, device: torch.device | str | None
    ) -> tuple[torch.dtype, torch.device]:
        return dtype or torch.get_default_dtype(), torch.device(device) if device else self.device or _CPU


def index_grid(shape: Sequence[int]) -> Grid:
    """The grid whose positions are its indices."""
    return Grid(0, [n - 1 for n in shape], tuple(shape))


def _by_kernel(
    leading: Sequence[int],
    lower: Sequence[float],
    upper: Sequence[float],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    nodes: int | Tensor = 0,
) -> Tensor | None:
    """(*leading, ndim) positions of the listed nodes, or of consecutive ones from the given index.

    It gives None where the kernel cannot run.
    """
    first, listed = (0, nodes.contiguous()) if isinstance(nodes, Tensor) else (nodes, None)
    size, wide = (*leading, len(shape)), accumulation_dtype(dtype)
    points = fill_constant("grid_points", size, wide, device, lower, upper, shape, first, listed)
    return None if points is None else as_dtype(points, dtype)


def _axis(low: float, high: float, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if (points := _by_kernel((count,), (low,), (high,), (count,), dtype, device)) is not None:
        return points.squeeze(1)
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
        self.axes: list[Tensor] = []

    def __call__(self, nodes: range | Tensor) -> Tensor:
        grid = self.grid
        count, chosen = (
            (nodes.stop - nodes.start, nodes.start) if isinstance(nodes, range) else (len(nodes), nodes)
        )
        points = _by_kernel((count,), grid.lower, grid.upper, grid.shape, self.dtype, self.device, chosen)
        if points is not None:
            return points
        self.axes = self.axes or grid.axes(dtype=self.dtype, device=self.device)
        rest = (
            torch.arange(nodes.start, nodes.stop, device=self.device) if isinstance(nodes, range) else nodes
        )
        columns = []
        for axis in reversed(self.axes):
            columns.append(axis[rest % axis.shape[0]])
            rest = rest // axis.shape[0]
        return torch.stack(columns[::-1], dim=-1)
