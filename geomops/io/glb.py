"""Binary glTF: the triangles of the default scene, placed as a viewer shows them before any animation."""

import base64
import json
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .polygons import Polygons, starts_of
from .text import cut_short

Array = NDArray[Any]
Json = dict[str, Any]

# A small file can place one mesh many times, or declare values that it does not store.
MOST_SCENE_VALUES = 300_000_000
MOST_SCENE_ARRAYS = 1_000_000
_COMPONENTS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC3": 3, "VEC4": 4, "MAT4": 16}
_TRIANGLES, _STRIP = 4, 5  # The modes below these are points and lines, and the one above is a fan.
# A file may require these extensions, since they are read or change no geometry.
_HARMLESS = (
    "KHR_mesh_quantization",
    "KHR_materials",
    "KHR_texture",
    "EXT_texture",
    "KHR_lights",
    "KHR_technique",
)


def _read_chunks(content: bytes) -> tuple[Json, memoryview]:
    if not content.startswith(b"glTF"):
        raise ValueError("it does not start with 'glTF', as a GLB file does")
    if len(content) < max(20, int.from_bytes(content[8:12], "little")):
        raise cut_short("chunks")
    version, _, json_bytes = struct.unpack_from("<III", content, 4)
    if version != 2:
        raise ValueError(f"it is glTF {version}, and only version 2 is read")
    return json.loads(content[20 : 20 + json_bytes]), memoryview(content)[28 + json_bytes :]


def _local_matrix(node: Json) -> Array:
    if "matrix" in node:
        return np.reshape(node["matrix"], (4, 4)).T
    x, y, z, w = node.get("rotation", (0, 0, 0, 1))
    skew, matrix = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]]), np.eye(4)
    matrix[:3, :3] += 2 * (w * skew + skew @ skew) / (x * x + y * y + z * z + w * w or 1)
    matrix[:3, :3] *= node.get("scale", 1)
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


def _transform(matrix: Array, points: Array) -> Array:
    """Unlike a matrix product, this rounds equal points equally wherever they are, so that they still weld."""
    return sum(matrix[..., :3, k] * points[:, k, None] for k in range(3)) + matrix[..., :3, 3]


def _triangles(indices: Array, mode: int) -> Array:
    if mode == _TRIANGLES:
        if len(indices) % 3:
            raise ValueError(f"a primitive of triangles has {len(indices)} corners")
        return indices.reshape(-1, 3)
    step = np.arange(max(len(indices) - 2, 0))
    odd = step % 2
    places = (step, step + 1 + odd, step + 2 - odd) if mode == _STRIP else (0 * step, step + 1, step + 2)
    faces = indices[np.stack(places, axis=1)]
    return faces[(faces != np.roll(faces, 1, axis=1)).all(1)]  # Repeated corners only join strips together.


class _Scene:
    def __init__(self, gltf: Json, binary: memoryview) -> None:
        self.gltf, self.nodes = gltf, gltf.get("nodes", [])
        self.buffers: dict[int, memoryview] = {}
        self.binary = binary
        children = {child for node in self.nodes for child in node.get("children", ())}
        roots = [index for index in range(len(self.nodes)) if index not in children]
        self.worlds: dict[int, Array] = {}
        for index in self.walk(roots):
            self.worlds[index] = self.worlds.get(index, np.eye(4)) @ _local_matrix(self.nodes[index])
            self.worlds |= dict.fromkeys(self.nodes[index].get("children", ()), self.worlds[index])
        self.roots = gltf["scenes"][gltf.get("scene", 0)].get("nodes", []) if gltf.get("scenes") else roots

    def walk(self, roots: list[int]) -> Iterator[int]:
        """Each node under these, depth first."""
        stack, seen = roots[::-1], set()
        while stack:
            index = stack.pop()
            if index in seen:
                raise ValueError(f"its node {index} has several parents, or is its own ancestor")
            seen.add(index)
            yield index
            stack += self.nodes[index].get("children", [])[::-1]

    def primitives(self) -> Iterator[tuple[int, Json]]:
        """Each primitive with faces, after the index of the node that shows it."""
        for index in self.walk(self.roots):
            node = self.nodes[index]
            if "EXT_mesh_gpu_instancing" in node.get("extensions", ()):
                raise ValueError("it uses EXT_mesh_gpu_instancing, which is not read; export it without")
            for primitive in self.gltf["meshes"][node["mesh"]]["primitives"] if "mesh" in node else ():
                if primitive.get("mode", _TRIANGLES) >= _TRIANGLES and "POSITION" in primitive["attributes"]:
                    yield index, primitive

    def morphs(self, node: Json, primitive: Json) -> list[tuple[float, int]]:
        """The weight and accessor of each morph target that is in effect."""
        weights = node.get("weights", self.gltf["meshes"][node["mesh"]].get("weights", ()))
        targets = zip(weights, primitive.get("targets", ()), strict=False)
        return [(weight, target["POSITION"]) for weight, target in targets if weight and "POSITION" in target]

    def check_size(self) -> None:
        values = arrays = 0
        for index, primitive in self.primitives():
            used = [primitive["attributes"]["POSITION"], primitive.get("indices")]
            used += [target for _, target in self.morphs(self.nodes[index], primitive)]
            accessors = [self.gltf["accessors"][number] for number in used if number is not None]
            arrays += len(accessors)
            values += sum(accessor["count"] * _WIDTHS[accessor["type"]] for accessor in accessors)
            if values > MOST_SCENE_VALUES or arrays > MOST_SCENE_ARRAYS:
                raise ValueError(
                    f"its scene places more than the limit of {MOST_SCENE_VALUES:,} coordinates and indices, "
                    f"or of {MOST_SCENE_ARRAYS:,} arrays of them"
                )

    def buffer(self, index: int) -> memoryview:
        uri = self.gltf["buffers"][index].get("uri")
        if uri is None:
            return self.binary
        if not uri.startswith("data:"):
            raise ValueError(f"its geometry is in another file, {uri[:80]!r}; export one self-contained GLB")
        if index not in self.buffers:
            self.buffers[index] = memoryview(base64.b64decode(uri.partition(",")[2]))
        return self.buffers[index]

    def stored(self, source: Json, component: int, count: int, width: int) -> Array:
        view, dtype = self.gltf["bufferViews"][source["bufferView"]], np.dtype(_COMPONENTS[component])
        data = self.buffer(view["buffer"])[view.get("byteOffset", 0) :][: view["byteLength"]]
        offset, stride = source.get("byteOffset", 0), view.get("byteStride") or width * dtype.itemsize
        if offset + (count - 1) * stride + width * dtype.itemsize > len(data):
            raise ValueError(f"an accessor reaches past the end of buffer view {source['bufferView']}")
        return np.ndarray((count, width), dtype, data, offset, (stride, dtype.itemsize))

    def read(self, index: int) -> Array:
        """An accessor's values, as (count, width) float64."""
        accessor = self.gltf["accessors"][index]
        component, count, width = accessor["componentType"], accessor["count"], _WIDTHS[accessor["type"]]
        if "bufferView" in accessor:
            values = self.stored(accessor, component, count, width).astype(np.float64)
        else:
            values = np.zeros((count, width))
        if sparse := accessor.get("sparse"):
            rows = self.stored(sparse["indices"], sparse["indices"]["componentType"], sparse["count"], 1)
            values[rows[:, 0]] = self.stored(sparse["values"], component, sparse["count"], width)
        if accessor.get("normalized"):
            return np.maximum(values / np.iinfo(_COMPONENTS[component]).max, -1)
        return values

    def skin_matrices(self, skin: Json, attributes: Json) -> Array:
        """One (4, 4) matrix per vertex, or one for all."""
        joints = np.stack([self.worlds[index] for index in skin["joints"]])
        if "inverseBindMatrices" in skin:
            inverses = self.read(skin["inverseBindMatrices"]).reshape(-1, 4, 4).transpose(0, 2, 1)
            joints = joints @ inverses[: len(joints)]
        # In the bind pose the joints differ only by rounding, which blending would turn into open seams.
        if np.abs(joints - joints[0]).max() <= 1e-5 * np.abs(joints[0, :3]).max():
            return joints[0]
        sets = [name.removeprefix("JOINTS") for name in attributes if name.startswith("JOINTS_")]
        indices = np.hstack([self.read(attributes[f"JOINTS{n}"]) for n in sets]).astype(np.int64)
        weights = np.hstack([self.read(attributes[f"WEIGHTS{n}"]) for n in sets])
        blended = sum(w[:, None, None] * joints[i] for i, w in zip(indices.T, weights.T, strict=True))
        totals = weights.sum(1)[:, None, None]
        return blended / np.where(totals > 0, totals, 1)

    def place(self, index: int, primitive: Json) -> tuple[Array, Array]:
        node, attributes = self.nodes[index], primitive["attributes"]
        vertices = self.read(attributes["POSITION"])
        indices = (
            self.read(primitive["indices"])[:, 0] if "indices" in primitive else np.arange(len(vertices))
        )
        if indices.max(initial=-1) >= len(vertices):
            raise ValueError(
                f"a primitive holds the index {indices.max():.0f}, but has {len(vertices)} vertices"
            )
        faces = _triangles(indices.astype(np.int64), primitive.get("mode", _TRIANGLES))
        for weight, target in self.morphs(node, primitive):
            vertices += weight * self.read(target)
        if "skin" in node and "JOINTS_0" in attributes:  # Its joints alone place a skinned mesh.
            matrix = self.skin_matrices(self.gltf["skins"][node["skin"]], attributes)
        else:
            matrix = self.worlds[index]
        is_mirrored = np.linalg.det(matrix[..., :3, :3]).mean() < 0
        return _transform(matrix, vertices), faces[:, ::-1] if is_mirrored else faces


def read_glb(content: bytes) -> Polygons:
    gltf, binary = _read_chunks(content)
    try:
        for name in gltf.get("extensionsRequired", ()):
            if not name.startswith(_HARMLESS):
                raise ValueError(f"it requires {name}, which is not read; export it without that extension")
        scene = _Scene(gltf, binary)
        scene.check_size()
        parts = [scene.place(index, primitive) for index, primitive in scene.primitives()]
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its glTF document has a missing or wrong entry ({error!r})") from error
    if not parts:
        raise ValueError("it holds no faces")
    vertices, faces = zip(*parts, strict=True)
    offsets = starts_of(np.array([len(part) for part in vertices]))
    shifted = [part + offset for part, offset in zip(faces, offsets, strict=True)]
    return Polygons.from_triangles(np.concatenate(vertices), np.concatenate(shifted))
