"""Pictures of fields, through matplotlib."""

from typing import Any

import torch
from torch import Tensor

from ._runtime.checks import check_floating, check_option, check_shape, check_type
from ._runtime.optional import optional_module
from .prepared.grid import Grid
from .reference.field.marching_cubes import index_grid


def new_figure(columns: int = 1, rows: int = 1, *, size: float = 4) -> Any:
    """A figure that needs no display, with room for `columns` by `rows` panels."""
    figure = optional_module("matplotlib.figure", "a picture").Figure
    return figure(figsize=(1.15 * size * columns, size * rows), layout="constrained")


def plot_field(
    values: Tensor, grid: Grid | None = None, *, axis: int = 2, index: int | None = None, ax: Any = None
) -> Any:
    """Draw a 2D field, or one slice of a 3D one, from red (negative) to blue (positive) with its zero contour.

    The slice is node `index` (by default the middle one) along `axis`. Returns the matplotlib axes.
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
    (across, columns), (up, rows) = axes.items()
    image = values.detach().cpu().double().T
    finite = image[image.isfinite()]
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


def plot_mesh(vertices: Tensor, faces: Tensor, colors: Tensor | None = None, *, ax: Any = None) -> Any:
    """Draw a mesh seen from +z: shaded, or coloured by one value per vertex. Returns the matplotlib axes."""
    ax = ax or optional_module("matplotlib.pyplot", "plot_mesh").subplots()[1]
    vertices, faces = vertices.detach().cpu().double(), faces.cpu()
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
