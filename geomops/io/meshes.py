"""Mesh files."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.checks import (
    all_finite,
    as_tensor,
    check_finite_vertices,
    check_floating,
    check_option,
    check_shape,
)
from geomops._runtime.indices import as_indices
from geomops._runtime.optional import optional_module
from geomops.ops.surface import weld as welding
from geomops.prepared.topology import as_faces

from .glb import read_glb
from .obj import read_obj
from .off import read_off
from .ply import read_ply
from .polygons import triangulate
from .stl import read_stl
from .writing import PathLike, write_whole

MOST_FILE_BYTES = 2**32
_READERS = {"obj": read_obj, "ply": read_ply, "stl": read_stl, "off": read_off, "glb": read_glb}
# STL has no shared vertices, and glTF splits them wherever a normal or UV differs.
_FORCED_APART = ("stl", "glb")


def load_mesh(
    path: PathLike, *, dtype: torch.dtype = torch.float32, weld: bool | None = None
) -> tuple[Tensor, Tensor]:
    """(V, 3) vertices and (F, 3) int64 faces, both in the file's order, from OBJ, PLY, STL, OFF or GLB.

    Polygons are split into triangles, and the parts of a scene are placed and concatenated. A file that is cut
    short, or holds a bad index or number, raises ValueError with the cause.

    Args:
        path: the file, whose extension gives its format.
        dtype: the dtype of the vertices. Survey coordinates need float64.
        weld: whether to merge vertices of equal position. None does so for STL and GLB, which force them apart.

    Example:
        >>> geomops.save_mesh("sphere.stl", *geomops.icosphere(0))
        >>> [len(geomops.load_mesh("sphere.stl", weld=weld)[0]) for weld in (None, False)]
        [12, 60]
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


def _check_rounding(path: PathLike, corners: Tensor) -> None:
    error, edge = (corners - corners.float()).abs().max(), (corners - corners.roll(1, 1)).norm(dim=-1).mean()
    if error > 0.01 * edge > 0:
        raise ValueError(
            f"cannot write {path}: it holds float32, which would move vertices by {error:.3g} where edges are "
            f"{edge:.3g} long. Write OBJ or OFF, or move the mesh to the origin."
        )


def save_mesh(path: PathLike, vertices: Any, faces: Any) -> None:
    """Write (V, 3) vertices and (F, 3) faces, or a `Topology`, as OBJ, PLY, STL, OFF or GLB.

    The extension of `path` gives the format. All but STL keep the vertex order. OBJ and OFF keep the digits of
    float64. The others hold float32, and refuse a mesh that this would distort. A failure keeps any old file.

    Example:
        >>> vertices, faces = geomops.icosphere(1)
        >>> geomops.save_mesh("sphere.obj", vertices, faces)
        >>> geomops.load_mesh("sphere.obj")[0].equal(vertices)
        True
    """
    trimesh = optional_module("trimesh", "save_mesh")
    kind, vertices = Path(path).suffix[1:].lower(), as_tensor(vertices).detach().cpu()
    check_option(f"the extension of {path}", kind, _READERS)
    check_floating("vertices", vertices)
    check_shape("vertices", vertices, "V", 3)
    check_finite_vertices(vertices)
    triangles = as_faces(faces, len(vertices))[0].cpu()
    if len(triangles) == 0:
        raise ValueError(f"cannot write {path}: faces is empty")
    options = {}
    if kind in ("obj", "off"):  # Text formats count decimal places, so a tiny mesh needs more of them.
        options["digits"] = max(17 - math.floor(math.log10(float(vertices.abs().max()) or 1)), 1)
    elif vertices.dtype == torch.float64:
        _check_rounding(path, vertices[triangles])
    mesh = trimesh.Trimesh(vertices.double().numpy(), triangles.numpy(), process=False)
    with write_whole(path) as file:
        mesh.export(file, file_type=kind, **options)
