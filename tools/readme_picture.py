"""Draws docs/results.png: python -m tools.readme_picture FOLDER, with the three meshes that the README credits."""

import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import geomops


def turned(vertices: Tensor, *axis_angle: float) -> Tensor:
    return vertices @ geomops.axis_angle_to_matrix(torch.tensor(axis_angle)).T


def draw(folder: Path) -> Figure:
    figure = Figure(figsize=(12, 3.1), layout="constrained")
    rough, edited, field, solid = figure.subplots(1, 4)

    vertices, faces = geomops.load_mesh(folder / "spot.obj")
    vertices, topology = turned(vertices, 0, 2.1, 0), geomops.Topology(faces)
    curvature = geomops.laplacian(
        vertices, topology, weights="cotangent", normalize="area", vertices=vertices
    )
    geomops.plot_mesh(vertices, faces, curvature.norm(dim=1).log1p(), ax=rough).set_title(
        "laplacian: curvature"
    )

    height = vertices[:, 1]
    top = height > height.quantile(0.85)
    handles = (top | (height < height.quantile(0.1))).nonzero()[:, 0]
    targets = vertices + top[:, None] * torch.tensor([0.15, 0.4, 0])
    moved = geomops.LaplacianEditor(vertices, topology, handles)(targets[handles], rigid_iterations=5)
    geomops.plot_mesh(moved, faces, ax=edited).set_title("LaplacianEditor: head raised")

    vertices, faces = geomops.load_mesh(folder / "makehuman_body.obj")
    grid = geomops.Grid.around(vertices, 256)
    distances = geomops.sample_grid(geomops.MeshSDF(vertices, faces), grid)
    geomops.plot_field(distances.amin(2), ax=field).set_title("MeshSDF: signed distance")

    vertices, faces = geomops.load_mesh(folder / "chair_model.obj")
    vertices, faces = geomops.make_watertight(vertices, faces, 160)
    upright = turned(vertices, 0.25, 0.7, 0)
    geomops.plot_mesh(upright, faces, ax=solid).set_title("make_watertight: from a soup")
    for axes in figure.axes:
        axes.set_axis_off()
    figure.axes[-1].remove()  # The colour bar.
    return figure


if __name__ == "__main__":
    draw(Path(sys.argv[1])).savefig(Path(__file__).parents[1] / "docs" / "results.png", dpi=80)
