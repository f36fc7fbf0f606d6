"""Binary glTF. trimesh reads the primitives, and the default scene's nodes place them.

trimesh's own scene reverses the nodes, drops one that has a camera, and moves a skinned mesh by its node.
"""

import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from geomops._runtime.indices import as_indices
from geomops._runtime.optional import optional_module

from .polygons import Polygons, starts_of
from .text import cut_short

Array = NDArray[Any]
Json = dict[str, Any]

MOST_SCENE_VALUES = 300_000_000  # A small file can place one mesh many times.
_POINTS, _LINES, _TRIANGLES, _STRIP, _FAN = 0, 1, 4, 5, 6
# A file may require these extensions, since they are read or change no geometry.
_HARMLESS = ("KHR_mesh_quantization", "KHR_materials", "KHR_texture", "EXT_texture", "KHR_lights", "KHR_tech")


def _unread_features(gltf: Json) -> Iterator[str]:
    """What trimesh would skip or misread without a word."""
    yield from (name for name in gltf.get("extensionsRequired", ()) if not name.startswith(_HARMLESS))
    if any(not buffer.get("uri", "data:").startswith("data:") for buffer in gltf.get("buffers", ())):
        yield "a buffer in another file"
    for node in gltf.get("nodes", ()):
        if "EXT_mesh_gpu_instancing" in node.get("extensions", ()):
            yield "EXT_mesh_gpu_instancing"
        mesh = gltf["meshes"][node["mesh"]] if "mesh" in node else {}
        if any(node.get("weights", mesh.get("weights", ()))):
            yield "morph weights other than zero"
        for primitive in mesh.get("primitives", ()):
            if primitive.get("mode") == _FAN:
                yield "a triangle fan"
            for index in {primitive["attributes"]["POSITION"], primitive.get("indices")} - {None}:
                if "sparse" in gltf["accessors"][index] or "bufferView" not in gltf["accessors"][index]:
                    yield "a sparse accessor"
                if gltf["accessors"][index].get("normalized"):
                    yield "normalized positions (KHR_mesh_quantization)"


def _world_matrices(nodes: list[Json], roots: list[int]) -> dict[int, Array]:
    """The world matrix of each node under these roots, in depth-first order."""
    rotate = optional_module("trimesh.transformations", "reading GLB").quaternion_matrix
    worlds: dict[int, Array] = {}
    stack = [(index, np.eye(4)) for index in reversed(roots)]
    while stack:
        index, parent = stack.pop()
        if index in worlds:
            raise ValueError(f"its node {index} has several parents, or is its own ancestor")
        node = nodes[index]
        local = rotate(np.roll(node.get("rotation", (0, 0, 0, 1)), 1))
        local[:3, :3] *= node.get("scale", 1)
        local[:3, 3] = node.get("translation", 0)
        worlds[index] = parent @ (np.reshape(node["matrix"], (4, 4)).T if "matrix" in node else local)
        stack += [(child, worlds[index]) for child in reversed(node.get("children", ()))]
    return worlds


def _skin_matrix(gltf: Json, binary: memoryview, skin: Json, worlds: dict[int, Array]) -> Array:
    """Where its first joint carries a skinned mesh. In the bind pose, every joint agrees with that."""
    world = worlds.get(skin["joints"][0], np.eye(4))
    if "inverseBindMatrices" not in skin:
        return world
    accessor = gltf["accessors"][skin["inverseBindMatrices"]]
    view = gltf["bufferViews"][accessor["bufferView"]]
    if "uri" in gltf["buffers"][view["buffer"]]:
        raise ValueError("its skin is outside its binary chunk, which is not read")
    offset = view.get("byteOffset", 0) + accessor.get("byteOffset", 0)
    return world @ np.frombuffer(binary, "<f4", 16, offset).reshape(4, 4).T


def _placed_parts(gltf: Json, binary: memoryview, geometry: list[Json]) -> list[tuple[Array, Json]]:
    """The matrix, and the vertices and faces, of each primitive that the default scene shows."""
    meshes: dict[int, list[Json]] = {}
    owners = [
        index
        for index, mesh in enumerate(gltf.get("meshes", ()))
        for primitive in mesh["primitives"]
        if primitive.get("mode", _TRIANGLES) in (_POINTS, _LINES, _TRIANGLES, _STRIP)
    ]
    for index, part in zip(owners, geometry, strict=True):
        if len(part.get("faces", ())):
            as_indices("a primitive", part["faces"].astype(np.int64), len(part["vertices"]), "F", 3)
            meshes.setdefault(index, []).append(part)
    nodes, scenes = gltf.get("nodes", []), gltf.get("scenes") or [{}]
    worlds, parts, values = _world_matrices(nodes, scenes[gltf.get("scene", 0)].get("nodes", [])), [], 0
    for index, matrix in worlds.items():
        if "skin" in nodes[index]:
            matrix = _skin_matrix(gltf, binary, gltf["skins"][nodes[index]["skin"]], worlds)
        for part in meshes.get(nodes[index].get("mesh"), ()):
            parts.append((matrix, part))
            values += max(part["vertices"].size + part["faces"].size, 300)  # Even a tiny part takes memory.
            if values > MOST_SCENE_VALUES:
                raise ValueError(f"its scene places more than the limit of {MOST_SCENE_VALUES:,} numbers")
    return parts


def read_glb(content: bytes) -> Polygons:
    reader = optional_module("trimesh.exchange.gltf", "reading GLB")
    if not content.startswith(b"glTF\2"):
        raise ValueError("it does not start as a GLB file of version 2 does")
    if len(content) < max(20, int.from_bytes(content[8:12], "little")):
        raise cut_short("chunks")
    json_end = 20 + int.from_bytes(content[12:16], "little")
    gltf = json.loads(content[20:json_end])
    try:
        if feature := next(_unread_features(gltf), None):
            raise ValueError(f"it uses {feature}, which is not read; export it without")
        geometry = reader.load_glb(io.BytesIO(content), skip_materials=True)["geometry"]
        parts = _placed_parts(gltf, memoryview(content)[json_end + 8 :], list(geometry.values()))
    except (LookupError, TypeError, AttributeError, AssertionError) as error:
        raise ValueError(f"its glTF document has a missing or wrong entry ({error!r})") from error
    if not parts:
        raise ValueError("its default scene holds no faces")
    vertices, faces = [], []
    starts = starts_of(np.array([len(part["vertices"]) for _, part in parts]))
    for (matrix, part), start in zip(parts, starts, strict=True):
        # Unlike a matrix product, this rounds equal points equally wherever they are, so that they still weld.
        vertices.append(sum(matrix[:3, k] * part["vertices"][:, k, None] for k in range(3)) + matrix[:3, 3])
        is_mirrored = np.linalg.det(matrix[:3, :3]) < 0
        faces.append(part["faces"][:, :: -1 if is_mirrored else 1].astype(np.int64) + start)
    return Polygons.from_triangles(np.concatenate(vertices), np.concatenate(faces))
