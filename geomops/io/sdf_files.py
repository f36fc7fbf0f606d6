"""Files of sampled fields."""

from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from geomops._runtime.checks import check_floating, check_shape
from geomops.prepared.base import check_version
from geomops.prepared.grid import Grid

from .writing import PathLike, write_whole

SDF_FILE_VERSION = 1


def write_sdf(file: BinaryIO, values: Tensor, grid: Grid) -> None:
    check_floating("values", values)
    check_shape("values", values, ..., *grid.shape)
    array = values.detach().cpu().to(torch.promote_types(values.dtype, torch.float32)).numpy()
    np.savez(file, format_version=SDF_FILE_VERSION, values=array, lower=grid.lower, upper=grid.upper)


def save_sdf(path: PathLike, values: Tensor, grid: Grid) -> None:
    """Write (..., *grid.shape) values and their `Grid` to `path`, as a NumPy .npz file.

    It holds `values` in at least float32, the grid's `lower` and `upper`, and `format_version`.

    Example:
        >>> grid = geomops.Grid((-1, -1), (1, 1), (5, 9))
        >>> geomops.save_sdf("disc.npz", grid.points().norm(dim=-1) - 0.5, grid)
    """
    with write_whole(path) as file:
        write_sdf(file, values, grid)


def load_sdf(path: PathLike) -> tuple[Tensor, Grid]:
    """The (..., *grid.shape) values, on CPU, and the grid that `save_sdf` or `python -m geomops sdf` wrote to `path`.

    Example:
        >>> geomops.save_sdf("zero.npz", torch.zeros(5, 9), geomops.Grid((-1, -1), (1, 1), (5, 9)))
        >>> values, grid = geomops.load_sdf("zero.npz")
        >>> grid.shape
        (5, 9)
    """
    with np.load(path) as file:
        check_version(
            "SDF file", int(file["format_version"]) if "format_version" in file else None, SDF_FILE_VERSION
        )
        values, lower = torch.from_numpy(file["values"]), file["lower"]
        return values, Grid(lower, file["upper"], values.shape[-len(lower) :])
