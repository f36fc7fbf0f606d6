"""Mesh files, through trimesh, and files of sampled fields."""

import contextlib
import io
import math
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from ._runtime.checks import (
    as_tensor,
    check_finite_vertices,
    check_floating,
    check_option,
    check_shape,
    optional_module,
)
from .prepared.base import check_version
from .prepared.grid import Grid
from .prepared.topology import as_faces

PathLike = str | os.PathLike[str]
SDF_FILE_VERSION = 1
_FORMATS = ("obj", "ply", "stl", "off", "glb")
# trimesh returns what it could read of a truncated text file, so the header's count is checked.
_FACE_COUNTS = {"ply": rb"element face (\d+)", "off": rb"OFF(?:\s|#.*)+\d+\s+(\d+)"}


@contextlib.contextmanager
def write_whole(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    target = Path(path).resolve()
    if not target.parent.is_dir() or target.is_dir():
        raise FileNotFoundError(f"cannot write {path}: it must name a file in a folder that exists")
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _obj_geometry(content: bytes) -> bytes:
    """Only the positions and faces: given materials or texture indices, trimesh splits and drops vertices."""
    text = re.sub(rb"\\\r?\n", b" ", content.removeprefix(b"\xef\xbb\xbf"))
    lines = re.findall(rb"(?:^|\r)[ \t]*([vf][ \t][^#\r\n]*)", text, flags=re.MULTILINE)
    geometry = re.sub(rb"/\S*", b"", b"\n".join(lines)).replace(b"\t", b" ")
    if re.search(rb"\nf[^\n]* 0\b", geometry):
        raise ValueError("a face holds the index 0, but OBJ indices count from 1")
    if re.search(rb"(?m)^[vf](?: +\S+){0,2} *$", geometry):
        raise ValueError("a vertex or face has fewer than three numbers; the file may be cut short")
    relative = re.search(rb"\nf[^\n]*-", geometry)
    if relative and geometry.rfind(b"\nv") > relative.start():
        raise ValueError(
            "relative (negative) face indices come before the last vertex; export with absolute ones"
        )
    return geometry


def load_mesh(path: PathLike, *, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """(V, 3) vertices in the file's order, and (F, 3) int64 faces, from OBJ, PLY, STL, OFF or GLB.

    Polygons are split into triangles. Nothing is merged, and the parts of a scene are placed and concatenated.
    """
    trimesh = optional_module("trimesh", "load_mesh")
    kind, content = Path(path).suffix[1:].lower(), Path(path).read_bytes()
    check_option(f"the extension of {path}", kind, _FORMATS)
    try:
        source = io.BytesIO(_obj_geometry(content) if kind == "obj" else content)
        options = {"process": False, "maintain_order": True, "fix_texture": False, "skip_materials": True}
        mesh = trimesh.load_mesh(source, file_type=kind, **options)
        if len(mesh.faces) == 0:
            raise ValueError("it holds no faces")
        promised = re.search(_FACE_COUNTS.get(kind, rb"(?!)"), content[:4096])
        if promised and len(mesh.faces) < int(promised[1]):
            raise ValueError(
                f"it holds {len(mesh.faces)} of its {int(promised[1])} faces; the file may be cut short"
            )
        vertices = as_tensor(mesh.vertices).to(dtype)
        check_shape("its vertices", vertices, "V", 3)
        check_finite_vertices(vertices)
        return vertices, as_faces(mesh.faces, len(vertices))[0].long()
    except Exception as error:  # trimesh raises whatever its parsers trip over.
        raise ValueError(f"cannot read {path} as a mesh: {error}") from error


def save_mesh(path: PathLike, vertices: Any, faces: Any) -> None:
    """Write OBJ, PLY, STL, OFF or GLB, by the extension. All but STL keep the vertex order."""
    trimesh = optional_module("trimesh", "save_mesh")
    kind, vertices = Path(path).suffix[1:].lower(), as_tensor(vertices).detach().cpu()
    check_option(f"the extension of {path}", kind, _FORMATS)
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
