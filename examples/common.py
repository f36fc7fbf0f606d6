"""What the examples share."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import geomops
from geomops.shapes import blob


def parse_options(
    description: str | None, *, takes_mesh: bool = True, parents: Sequence[argparse.ArgumentParser] = ()
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, parents=parents)
    if takes_mesh:
        parser.add_argument("mesh", type=Path, nargs="?", help="a mesh file (default: a generated shape)")
    parser.add_argument(
        "--output", type=Path, default=Path("output"), help="the folder for results (default output)"
    )
    parser.add_argument("--quick", action="store_true", help="a few seconds, at low quality")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    return options


def unit_mesh(path: Path | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The welded mesh, moved into the unit ball, with the centre and radius that undo that."""
    vertices, faces = blob(4) if path is None else geomops.load_mesh(path, dtype=torch.float64)
    vertices, corners = vertices[faces].flatten(0, 1).unique(dim=0, return_inverse=True)
    center = (vertices.amin(0) + vertices.amax(0)) / 2
    radius = (vertices - center).norm(dim=1).max()
    return ((vertices - center) / radius).float(), corners.view(-1, 3), center, radius


class Rig:
    """A chain of joints along the mesh's longest axis, with smooth weights."""

    def __init__(self, vertices: Tensor, count: int = 5) -> None:
        along = vertices[:, (vertices.amax(0) - vertices.amin(0)).argmax()]
        stops = torch.linspace(along.min(), along.max(), count + 1)
        self.weights = (
            -4 * ((along[:, None] - (stops[1:] + stops[:-1]) / 2) / stops.diff()).square()
        ).softmax(1)
        self.joints = (-(8 * (along - stops[:-1, None])).square()).softmax(1) @ vertices
        self.skeleton = geomops.Skeleton(torch.arange(count) - 1)

    def pose(self, vertices: Tensor, angles: Tensor) -> Tensor:
        _, transforms = geomops.kinematic_chain(
            geomops.axis_angle_to_matrix(angles), self.joints, self.skeleton
        )
        return geomops.skin(vertices, transforms, self.weights, method="dual_quaternion")
