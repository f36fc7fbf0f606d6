"""Geomview's OFF, as tables for `np.loadtxt`. Each mesh library refuses or misreads either colours or polygons."""

import numpy as np

from .polygons import Polygons, starts_of
from .text import cut_short, read_table, text_lines


def read_off(content: bytes) -> Polygons:
    lines = [row for line in text_lines(content) if (row := line.partition("#")[0].strip())]
    prefix, keyword, rest = "".join(lines[:1]).partition("OFF")
    if not keyword or prefix.strip("STCN") or "BINARY" in rest:
        raise ValueError("it does not start with OFF (binary, 4OFF and nOFF files are not read)")
    lines[:1] = [rest] if rest else []  # ModelNet writes the counts straight after the keyword.
    if not lines:
        raise cut_short("header")
    vertex_count, face_count = read_table(lines[:1], "counts", np.uint64, range(2))[0].tolist()
    if len(lines) <= vertex_count + face_count:
        raise cut_short(f"{vertex_count} vertices and {face_count} faces")
    vertices = read_table(lines[1 : 1 + vertex_count], "vertices", np.float64, range(3))
    faces = np.array(lines[1 + vertex_count :][:face_count], object)
    sizes = read_table(faces, "faces", np.uint32, [0])[:, 0].astype(np.int64)
    is_short = sizes >= [len(row.split()) for row in faces]
    if is_short.any():
        raise ValueError(f"face {is_short.argmax()} has too few indices; the file may be cut short")
    corners, starts = np.empty(sizes.sum(), np.int64), starts_of(sizes)
    for size in np.unique(sizes[sizes > 0]):
        table = read_table(faces[sizes == size], f"faces of {size} corners", np.int64, range(1, 1 + size))
        corners[starts[sizes == size, None] + np.arange(size)] = table
    return Polygons(vertices=vertices, corners=corners, sizes=sizes)
