"""Mesh files, and files of sampled fields."""

import contextlib
import math
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from ._runtime.checks import (
    all_finite,
    as_indices,
    as_tensor,
    check_finite_vertices,
    check_floating,
    check_option,
    check_shape,
    optional_module,
)
from .io.glb import read_glb
from .io.obj import read_obj
from .io.off import read_off
from .io.ply import read_ply
from .io.polygons import triangulate
from .io.stl import read_stl
from .ops import weld as welding
from .prepared.base import check_version
from .prepared.grid import Grid
from .prepared.topology import as_faces

PathLike = str | os.PathLike[str]
SDF_FILE_VERSION = 1
MOST_FILE_BYTES = 2**32
_READERS = {"obj": read_obj, "ply": read_ply, "stl": read_stl, "off": read_off, "glb": read_glb}
_FORCED_APART = (
    "stl",
    "glb",
)  # STL has no shared vertices, and glTF splits them wherever a normal or UV differs.


@contextlib.contextmanager
def write_whole(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete, and keeps its permissions."""
    target = Path(path).resolve()
    if not target.parent.is_dir() or target.is_dir():
        raise FileNotFoundError(f"cannot write {path}: it must name a file in a folder that exists")
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        # A private file's replacement must not be open to others even for a moment.
        mode = 0o600 if target.exists() else 0o666
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def load_mesh(
    path: PathLike, *, dtype: torch.dtype = torch.float32, weld: bool | None = None
) -> tuple[Tensor, Tensor]:
    """(V, 3) vertices and (F, 3) int64 faces, both in the file's order, from OBJ, PLY, STL, OFF or GLB.

    Polygons are split into triangles, and the parts of a scene are placed and concatenated. `weld` merges
    vertices of equal position. By default it does so for STL and GLB, which force vertices apart.
    """
    kind = Path(path).suffix[1:].lower()
    check_option(f"the extension of {path}", kind, _READERS)
    check_option("weld", weld, (None, True, False))
    check_floating("dtype", torch.empty(0, dtype=dtype))
    try:
        if (size := Path(path).stat().st_size) > MOST_FILE_BYTES:
            raise ValueError(f"it has {size:,} bytes; the limit is {MOST_FILE_BYTES:,}")
        polygons = _READERS[kind](Path(path).read_bytes())
        vertices = torch.from_numpy(polygons.vertices)
        check_finite_vertices(vertices)
        as_indices("a face", polygons.corners, len(vertices), "N")
        faces = torch.from_numpy(triangulate(polygons))
        if len(faces) == 0:
            raise ValueError("it holds no faces")
        if kind in _FORCED_APART if weld is None else weld:
            vertices, faces, _ = welding.weld(vertices, faces)
        if not all_finite(vertices := vertices.to(dtype)):
            raise ValueError(f"its coordinates are too large for {dtype}")
        return vertices, faces
    except ValueError as error:
        raise ValueError(f"cannot read {path} as a mesh: {error}") from error


def save_mesh(path: PathLike, vertices: Any, faces: Any) -> None:
    """Write OBJ, PLY, STL, OFF or GLB, by the extension. All but STL keep the vertex order."""
    trimesh = optional_module("trimesh", "save_mesh")
    kind, vertices = Path(path).suffix[1:].lower(), as_tensor(vertices).detach().cpu()
    check_option(f"the extension of {path}", kind, _READERS)
    check_floating("vertices", vertices)
    check_shape("vertices", vertices, "V", 3)
    check_finite_vertices(vertices)
    triangles = as_faces(faces, len(vertices))[0].cpu()
    if len(triangles) == 0:
        raise ValueError(f"cannot write {path}: faces is empty")
    # Text formats count decimal places, so a tiny mesh needs more of them.
    digits = max(17 - math.floor(math.log10(float(vertices.abs().max()) or 1)), 1)
    mesh = trimesh.Trimesh(vertices.double().numpy(), triangles.numpy(), process=False)
    with write_whole(path) as file:
        mesh.export(file, file_type=kind, **({"digits": digits} if kind in ("obj", "off") else {}))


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
