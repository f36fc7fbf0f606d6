"""STL, through trimesh. That returns what it could read of a cut file, so the file's own counts are checked."""

import collections
import io

import numpy as np

from geomops._runtime.optional import optional_module

from .polygons import Polygons
from .text import cut_short, is_utf16, text_lines

_HEADER_BYTES, _TRIANGLE_BYTES = 84, 50
MOST_SOLIDS = 2_000  # trimesh takes quadratic time to name them.


def read_stl(content: bytes) -> Polygons:
    reader = optional_module("trimesh.exchange.stl", "reading STL")
    count_bytes = content[_HEADER_BYTES - 4 : _HEADER_BYTES]
    count = int.from_bytes(count_bytes, "little")
    size = _HEADER_BYTES + _TRIANGLE_BYTES * count
    # The first word does not tell: many binary files start with "solid" too. Text has no zero in the count.
    if len(content) == size or (0 in count_bytes and not is_utf16(content)):
        if len(content) < size:
            raise cut_short(f"{count} triangles")
        if len(content) > size:
            raise ValueError(
                f"{len(content) - size} bytes follow the {count} triangles that its header declares"
            )
        loaded = reader.load_stl_binary(io.BytesIO(content))
    else:
        text = "".join(text_lines(content)).lower()
        if "solid" not in text:
            raise ValueError("it is neither a binary STL nor text that starts with 'solid'")
        if text.count("endsolid") > MOST_SOLIDS:
            raise ValueError(f"it holds more than the limit of {MOST_SOLIDS:,} solids; export it as binary")
        if "endsolid" not in text or "solid" in text.rpartition("endsolid")[2].partition("\n")[2]:
            raise cut_short("last solid, which has no endsolid")
        keywords = collections.Counter(line.lstrip()[:5] for line in text.splitlines())
        count = keywords["facet"]
        if keywords["verte"] != 3 * count:
            raise ValueError(f"its {count} facets need three vertices each, but it has {keywords['verte']}")
        loaded = reader.load_stl_ascii(io.StringIO(text))
    solids = loaded["geometry"].values() if "geometry" in loaded else [loaded]
    vertices = np.concatenate([np.empty((0, 3)), *(solid["vertices"] for solid in solids)])
    if len(vertices) != 3 * count:
        raise ValueError("a vertex does not hold three coordinates with decimal points")
    return Polygons.from_triangles(vertices, np.arange(len(vertices)).reshape(-1, 3))
