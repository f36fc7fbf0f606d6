"""Pictures of fields and meshes, through matplotlib."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._runtime.checks import check_floating, check_option, check_shape, check_type
from ._runtime.optional import optional_module
from .prepared.grid import Grid, index_grid
from .prepared.topology import as_faces


def new_figure(columns: int = 1, rows: int = 1, *, size: float = 4) -> Any:
    """A figure that needs no display, with room for `columns` by `rows` panels."""
    figure = optional_module("matplotlib.figure", "a picture").Figure
    return figure(figsize=(1.15 * size * columns, size * rows), layout="constrained")


def plot_field(
    values: Tensor, grid: Grid | None = None, *, axis: int = 2, index: int | None = None, ax: Any = None
) -> Any:
    """Draw a 2D field, or one slice of a 3D one, from red (negative) to blue (positive) with its zero contour.

    Args:
        values: (X, Y) or (X, Y, Z).
        grid: where the values lie. By default, their indices are their coordinates.
        axis, index: the slice of a 3D field is at node `index` along `axis`, by default the middle one.
        ax: the matplotlib axes to draw on, which are returned. By default, those of a new figure.

    Example:
        >>> grid = geomops.Grid((-1, -1, -1), (1, 1, 1), (9, 9, 9))
        >>> geomops.plot_field(grid.points().norm(dim=-1) - 0.5, grid, axis=0).get_title()
        'x = 0'
    """
    check_floating("values", values)
    if values.dim() not in (2, 3):
        raise ValueError(f"values must have 2 or 3 dimensions, got shape {tuple(values.shape)}")
    grid = grid or index_grid(values.shape)
    check_type("grid", grid, Grid)
    check_shape("values", values, *grid.shape)
    ax = ax or optional_module("matplotlib.pyplot", "plot_field").subplots()[1]
    axes = dict(zip("xyz", grid.axes(dtype=torch.float64, device="cpu"), strict=False))
    if values.dim() == 3:
        check_option("axis", axis, (0, 1, 2))
        index = values.shape[axis] // 2 if index is None else index
        values = values.select(axis, index)
        ax.set_title(f"{'xyz'[axis]} = {axes.pop('xyz'[axis])[index]:.3g}")
    across, up = axes
    image, columns, rows = (x.detach().cpu().double().numpy() for x in (values.T, axes[across], axes[up]))
    finite = image[np.isfinite(image)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    size = max(-low, high) or 1.0
    # Each sign gets its own scale, since the inside of a shape is usually far shallower than the outside.
    norm = optional_module("matplotlib.colors", "plot_field").TwoSlopeNorm(
        0, low if low < 0 else -size, high if high > 0 else size
    )
    ax.figure.colorbar(
        ax.pcolormesh(columns, rows, image, cmap="RdBu", norm=norm, shading="nearest"), ax=ax, shrink=0.8
    )
    if low < 0 < high and min(image.shape) > 1:
        ax.contour(columns, rows, image, levels=[0], colors="black", linewidths=1)
    ax.set(xlabel=across, ylabel=up, aspect="equal")
    return ax


def plot_mesh(vertices: Tensor, faces: Any, colors: Tensor | None = None, *, ax: Any = None) -> Any:
    """Draw a shaded mesh, as seen from +z.

    Args:
        vertices: (V, 3).
        faces: (F, 3), or a `Topology`.
        colors: (V,) values, shown from purple at the lowest to yellow at the 98th percentile.
        ax: the matplotlib axes to draw on, which are returned. By default, those of a new figure.

    Example:
        >>> vertices, faces = geomops.icosphere(1)
        >>> geomops.plot_mesh(vertices, faces, vertices[:, 1]).figure.savefig("sphere.png")
    """
    check_floating("vertices", vertices)
    check_shape("vertices", vertices, "V", 3)
    if colors is not None:
        check_shape("colors", colors, len(vertices))
    vertices, faces = vertices.detach().cpu().double(), as_faces(faces, len(vertices))[0].cpu()
    ax = ax or optional_module("matplotlib.pyplot", "plot_mesh").subplots()[1]
    # Faces are painted from back to front.
    faces = faces[vertices[faces, 2].sum(1).argsort()]
    corners = vertices[faces]
    normals = torch.linalg.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    light = 0.45 + 0.55 * (
        normals @ normals.new_tensor([0.3, 0.4, 0.866]) / normals.norm(dim=1)
    ).abs().nan_to_num(1)
    tint = normals.new_tensor([[0.7, 0.78, 0.9]])
    if colors is not None:
        shade = colors.detach().cpu().double()[faces].mean(1)
        shade = ((shade - shade.min()) / (shade.quantile(0.98) - shade.min())).nan_to_num(0)
        tint = torch.from_numpy(
            optional_module("matplotlib", "plot_mesh").colormaps["viridis"](shade.numpy())
        )[:, :3]
    paint = (tint * light.unsqueeze(1)).clamp(0, 1).numpy()
    polygons = optional_module("matplotlib.collections", "plot_mesh").PolyCollection
    ax.add_collection(polygons(corners[..., :2].numpy(), facecolors=paint, edgecolors=paint, linewidths=0.2))
    ax.autoscale()
    ax.set(aspect="equal", xticks=[], yticks=[])
    return ax
