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
    """Write (..., *grid.shape) values as a NumPy .npz with `values`, `lower`, `upper` and `format_version`."""
    with write_whole(path) as file:
        write_sdf(file, values, grid)


def load_sdf(path: PathLike) -> tuple[Tensor, Grid]:
    """The values and grid in a file from `save_sdf` or `python -m geomops sdf`."""
    with np.load(path) as file:
        check_version(
            "SDF file", int(file["format_version"]) if "format_version" in file else None, SDF_FILE_VERSION
        )
        values, lower = torch.from_numpy(file["values"]), file["lower"]
        return values, Grid(lower, file["upper"], values.shape[-len(lower) :])
