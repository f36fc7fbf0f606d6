"""Files of point clouds."""

import io
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from geomops._runtime.checks import all_finite, check_floating, check_option

from . import obj, ply
from .text import read_table, text_lines

Arrays = tuple[NDArray[Any], NDArray[Any] | None]  # Points, and normals if there are any.
_NORMAL_NAMES = ("nx", "ny", "nz"), ("normal_x", "normal_y", "normal_z")
# A row that names the columns in any other order stays in the table, where it is an error.
_XYZ_HEADER = re.compile(r"\W*x[^,;yz]*[,;\s]\W*y", re.IGNORECASE)
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # A spreadsheet writes a failed cell as #N/A or #DIV/0!.
_UNIT_TOLERANCE = 0.02  # Text files round normals to as few as two decimals.


class Points(NamedTuple):
    """A cloud from a file.

    Attributes:
        points: (N, 3) in the file's order, or (N, 2) from a table of two columns.
        normals: (N, 3), or None.
    """

    points: Tensor
    normals: Tensor | None


def _read_ply(content: bytes) -> Arrays:
    elements = ply.read_columns(content, {"x", "y", "z"}.union(*_NORMAL_NAMES))
    points = ply.vertex_table(elements, "xyz")
    if points is None:
        raise ValueError("it holds no vertices with x, y and z")
    normals = (ply.vertex_table(elements, names) for names in _NORMAL_NAMES)
    return points, next((found for found in normals if found is not None), None)


def _read_obj(content: bytes) -> Arrays:
    found = obj.Statements(content)
    points, normals = found.coordinates("v"), found.coordinates("vn")
    has_normal = np.array([word.count("/") == 2 and word[-1] != "/" for word in found.corners()], bool)
    if len(normals) == 0 or not has_normal.any():
        return points, normals if len(normals) == len(points) else None
    # Faces pair vertices with normals. A vertex on a crease has several, and gets their mean direction.
    used = np.unique(np.stack([found.indices(keyword, has_normal) for keyword in ("v", "vn")], 1), axis=0)
    if (used >= [len(points), len(normals)]).any():
        raise ValueError("a face refers to a vertex or normal that the file does not hold")
    sums = np.zeros_like(points)
    np.add.at(sums, used[:, 0], normals[used[:, 1]])
    lengths = np.linalg.norm(sums, axis=1, keepdims=True)
    return points, sums / np.where(lengths > 0, lengths, 1)


def _split_table(table: NDArray[Any]) -> Arrays:
    """Columns 4 to 6 may as well be colours, so they count as normals only if they have unit length."""
    if table.ndim != 2 or table.shape[1] < 2 or table.dtype.kind not in "fiu":
        raise ValueError(
            f"it must hold a table of numbers with a row for each point, got {table.dtype} {table.shape}"
        )
    points, extra = table[:, :3].astype(np.float64), table[:, 3:6].astype(np.float64)
    lengths = np.linalg.norm(extra, axis=1)
    are_normals = extra.shape[1] == 3 and ((np.abs(lengths - 1) < _UNIT_TOLERANCE) | (lengths == 0)).all()
    return points, extra if are_normals else None


def _read_xyz(content: bytes) -> Arrays:
    rows = (_COMMENT.split(line)[0].strip().rstrip(",;") for line in text_lines(content))
    lines = [row for row in rows if row and not row.startswith("//")]
    if lines and _XYZ_HEADER.match(lines[0]):
        del lines[0]
    # One delimiter holds for the whole file, so that "0,5 1,5" is an error and not four columns.
    delimiter = next((mark for mark in ";," if mark in "".join(lines[:1])), None)
    if delimiter == ";":  # Then a comma is a decimal point.
        lines = [line.replace(",", ".") for line in lines]
    table = read_table(lines, "points", np.float64, delimiter=delimiter)
    return _split_table(table if table.size else np.empty((0, 3)))


def _read_npy(content: bytes) -> Arrays:
    return _split_table(np.lib.format.read_array(io.BytesIO(content), allow_pickle=False))


READERS = {"ply": _read_ply, "obj": _read_obj, "xyz": _read_xyz, "npy": _read_npy}


def is_cloud_file(path: str | os.PathLike[str]) -> bool:
    """Whether it is of a format that `load_points` reads, and has no faces."""
    kind = Path(path).suffix[1:].lower()
    try:
        if kind == "ply":
            return not ply.declares_faces(Path(path).read_bytes())
        if kind == "obj":
            return not any(line.split()[:1] == ["f"] for line in text_lines(Path(path).read_bytes()))
    except ValueError:
        return False  # Loading it will name the cause.
    return kind in READERS


def load_points(path: str | os.PathLike[str], *, dtype: torch.dtype = torch.float32) -> Points:
    """The points of a PLY, OBJ, XYZ or NPY file, with their normals if it has any. A mesh gives its vertices.

    Args:
        path: the file, whose extension gives its format.
        dtype: the dtype of both results. Survey coordinates need float64.

    Returns:
        `.points` (N, 3), and `.normals` (N, 3) or None.

    Example:
        >>> geomops.save_mesh("sphere.ply", *geomops.icosphere(0))
        >>> geomops.load_points("sphere.ply").points.shape
        torch.Size([12, 3])
    """
    kind = Path(path).suffix[1:].lower()
    check_option(f"the extension of {path}", kind, READERS)
    check_floating("dtype", torch.empty(0, dtype=dtype))
    try:
        points, normals = READERS[kind](Path(path).read_bytes())
        if len(points) == 0:
            raise ValueError("it holds no points")
        is_finite = np.isfinite(points).all(1)
        if not is_finite.all():
            raise ValueError(f"point {is_finite.argmin()} is {points[is_finite.argmin()].tolist()}")
        if not all_finite(rounded := torch.from_numpy(points).to(dtype).contiguous()):
            raise ValueError(f"its coordinates are too large for {dtype}")
    except ValueError as error:
        raise ValueError(f"cannot read {path} as a cloud: {error}") from error
    if normals is not None:
        # Programs write zeros or NaN for the normals that they do not have.
        normals = np.where(np.isfinite(normals).all(1, keepdims=True), normals, 0)
    has_normals = normals is not None and normals.any()
    return Points(
        points=rounded, normals=torch.from_numpy(normals).to(dtype).contiguous() if has_normals else None
    )
