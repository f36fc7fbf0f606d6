"""Sample a mesh's signed distance on a cubic grid, and save it as .npz."""

import argparse
import contextlib
import math
import os
from pathlib import Path

import torch

from geomops.fields.mesh_sdf import MeshSDF
from geomops.fields.sampling import sample_grid
from geomops.io.meshes import load_mesh
from geomops.io.sdf_files import write_sdf
from geomops.io.writing import write_whole
from geomops.plot import new_figure, plot_field
from geomops.prepared.grid import Grid


def add_sign_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sign",
        choices=("solid", "normal"),
        default="solid",
        help="negative in what the mesh encloses (solid, the default), or behind the nearest surface",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("mesh", type=Path, metavar="MESH", help="an OBJ, PLY, STL, OFF or GLB file")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.npz")
    parser.add_argument(
        "--resolution", type=int, default=128, metavar="N", help="nodes per axis (default 128)"
    )
    parser.add_argument(
        "--padding", type=float, default=0.05, help="the margin, as a share of the mesh's size (default 0.05)"
    )
    add_sign_argument(parser)
    parser.add_argument("--unsigned", action="store_true", help="store the distance without a sign")
    parser.add_argument("--slice", type=Path, metavar="PICTURE.png", help="also draw the three middle slices")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")


def run(options: argparse.Namespace) -> None:
    if options.resolution < 2 or not 0 <= options.padding < math.inf:
        raise ValueError(
            f"--resolution must be at least 2 and --padding at least 0, got {options.resolution} and {options.padding}"
        )
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch sees none")
    paths = [os.path.realpath(path) for path in (options.mesh, options.output, options.slice) if path]
    if len(set(paths)) < len(paths):
        raise ValueError("MESH, --output and --slice must be different files")
    vertices, faces = load_mesh(options.mesh, dtype=torch.float64)
    grid = Grid.around(vertices[faces.unique()], options.resolution, padding=options.padding)
    # Centred first, a mesh in survey coordinates loses nothing to float32.
    center = (
        torch.tensor(grid.lower, dtype=torch.float64) + torch.tensor(grid.upper, dtype=torch.float64)
    ) / 2
    half = (grid.upper[0] - grid.lower[0]) / 2
    centered = (vertices - center).to(options.device, torch.float32)
    sdf = MeshSDF(centered, faces, signed=not options.unsigned, sign=options.sign)
    figure = new_figure(3) if options.slice else None
    # The files are opened first, so that a bad path fails before the work.
    with write_whole(options.slice) if options.slice else contextlib.nullcontext() as picture:
        with write_whole(options.output) as file:
            values = sample_grid(sdf, Grid(-half, half, grid.shape), progress=True)
            write_sdf(file, values, grid)
        if figure is not None:
            for axis, panel in enumerate(figure.subplots(1, 3)):
                plot_field(values, grid, axis=axis, ax=panel)
            figure.savefig(picture, format=options.slice.suffix[1:].lower() or "png")
    print(
        f"wrote {options.output}: {options.resolution}³ values from {values.min():.4g} to {values.max():.4g}"
    )
    if not options.unsigned and options.sign == "solid" and not sdf.is_closed:
        print("the mesh is open, so the sign changes across its openings")
