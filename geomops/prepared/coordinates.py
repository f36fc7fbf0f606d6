"""The conventions that turn a heatmap's indices into coordinates."""

from collections.abc import Sequence

from geomops._runtime.checks import check_option

from .grid import Grid

CONVENTIONS = ("pixel", "corners", "centers", "unit")


def flatten_coords(coords: str | Grid, sizes: Sequence[int]) -> tuple[str, list[float]]:
    """`coords` as op arguments: its name, and for a Grid the scale and offset of each axis."""
    if not isinstance(coords, Grid):
        check_option("coords (unless a Grid)", coords, CONVENTIONS)
        return coords, []
    if tuple(sizes) != coords.shape:
        raise ValueError(f"coords is a Grid of shape {coords.shape}, but the maps have shape {tuple(sizes)}")
    return "grid", [
        x for axis in range(coords.ndim)[::-1] for x in (coords.spacing[axis], coords.lower[axis])
    ]


def axis_affine(coords: str, grid: Sequence[float], sizes: Sequence[int]) -> list[float]:
    """Scale, offset, scale, offset, ...: index i becomes scale * i + offset. The last axis comes first."""
    if coords == "grid":
        return list(grid)
    affine: list[float] = []
    for n in reversed(sizes):
        if coords == "corners":
            affine += (2 / (n - 1), -1.0) if n > 1 else (0.0, 0.0)
        elif coords == "centers":
            affine += (2 / n, 1 / n - 1)
        else:
            affine += (1 / n if coords == "unit" else 1.0, 0.0)
    return affine
