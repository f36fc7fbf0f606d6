import base64
import json
import struct

import numpy as np
import pytest
import torch

from geomops import load_mesh
from tests.support import assert_close

pytest.importorskip("trimesh")

SQUARE = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], "f4")
FACES = [[0, 1, 2], [0, 2, 3]]
QUARTER_TURN = [0, 0, 0.5**0.5, 0.5**0.5]  # About z.
COMPONENTS = {"int16": 5122, "uint8": 5121, "uint16": 5123, "uint32": 5125, "float32": 5126}


class Glb:
    """A file that shows one unit square, until a test changes it."""

    def __init__(self, path):
        self.path, self.binary = path, b""
        self.json = {"asset": {"version": "2.0"}, "accessors": [], "bufferViews": [], "buffers": [{}]}
        self.primitive = {"attributes": {"POSITION": self.add(SQUARE)}}
        self.primitive["indices"] = self.add(np.array(FACES, "u2").reshape(6, 1))
        self.mesh = {"primitives": [self.primitive]}
        self.json |= {"meshes": [self.mesh], "nodes": [{"mesh": 0}], "scenes": [{"nodes": [0]}]}

    def view(self, values, **entries):
        self.json["bufferViews"].append(
            {"buffer": 0, "byteOffset": len(self.binary), "byteLength": values.nbytes} | entries
        )
        self.binary += values.tobytes() + bytes(-values.nbytes % 4)
        return {
            "bufferView": len(self.json["bufferViews"]) - 1,
            "componentType": COMPONENTS[values.dtype.name],
        }

    def add(self, values):
        kind = {1: "SCALAR", 3: "VEC3", 4: "VEC4", 16: "MAT4"}[values.shape[1]]
        self.json["accessors"].append(self.view(values) | {"count": len(values), "type": kind})
        return len(self.json["accessors"]) - 1

    def load(self, end=None, **entries):
        text = json.dumps(self.json | entries).encode()
        text += b" " * (-len(text) % 4)
        chunks = struct.pack("<I4s", len(text), b"JSON") + text
        chunks += struct.pack("<I4s", len(self.binary), b"BIN") + self.binary
        self.path.write_bytes((struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks)[:end])
        return load_mesh(self.path, weld=False)


@pytest.fixture
def glb(tmp_path):
    return Glb(tmp_path / "scene.glb")


def assert_squares(mesh, *squares):
    assert_close(mesh[0], torch.tensor(np.concatenate(squares), dtype=torch.float32))
    assert mesh[1].tolist() == [[4 * i + k for k in face] for i in range(len(squares)) for face in FACES]


def test_nodes_of_the_default_scene_are_placed_depth_first(glb):
    lifted = [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 3, 1]
    nodes = [
        {"mesh": 0, "matrix": lifted, "camera": 0},
        {"mesh": 0, "translation": [1, 0, 0]},
        {"children": [3, 1], "translation": [0, 0, 1], "rotation": QUARTER_TURN, "scale": [2, 3, 1]},
        {"mesh": 0},
        {"mesh": 0, "translation": [9, 9, 9]},
    ]
    turned = np.array([[0, 0, 1], [0, 2, 1], [-3, 2, 1], [-3, 0, 1]])
    mesh = glb.load(nodes=nodes, scene=1, scenes=[{"nodes": [4]}, {"nodes": [2, 0]}])
    assert_squares(mesh, turned, np.add(turned, [0, 2, 0]), np.add(SQUARE, [0, 0, 3]))


def test_a_chain_of_thousands_of_nodes(glb):
    nodes = [{"children": [i + 1], "translation": [0, 0, 1]} for i in range(3000)]
    assert_squares(glb.load(nodes=[*nodes, {"mesh": 0}]), np.add(SQUARE, [0, 0, 3000]))


def test_a_mirrored_node_keeps_its_outside(glb):
    vertices, faces = glb.load(nodes=[{"mesh": 0, "scale": [-1, 1, 1]}])
    a, b, c = vertices[faces].unbind(1)
    assert torch.linalg.cross(b - a, c - a).tolist() == [[0, 0, 1]] * 2


def test_strips_beside_points_and_lines(glb):
    attributes, strip = glb.primitive["attributes"], glb.add(np.array([[1], [2], [0], [3]], "u1"))
    glb.json["meshes"].insert(0, {"primitives": [{"attributes": attributes, "mode": m} for m in range(4)]})
    glb.mesh["primitives"].append({"attributes": attributes, "mode": 5, "indices": strip})
    vertices, faces = glb.load(nodes=[{"mesh": 0, "children": [1]}, {"mesh": 1}])
    a, b, c = vertices[faces].unbind(1)
    assert faces.sort().values.tolist() == [*FACES, [4, 5, 6], [4, 6, 7]]
    assert torch.linalg.cross(b - a, c - a).tolist() == [[0, 0, 1]] * 4


def test_whole_and_interleaved_positions(glb):
    padded = np.pad(SQUARE * 300, ((0, 0), (1, 0))).astype("i2")
    glb.json["accessors"][0] |= glb.view(padded, byteStride=8) | {"byteOffset": 2}
    assert_squares(glb.load(extensionsRequired=["KHR_mesh_quantization", "KHR_texture_basisu"]), 300 * SQUARE)


def test_a_node_overrides_the_morph_weights_of_its_mesh(glb):
    glb.primitive["targets"], glb.mesh["weights"] = [{"POSITION": 0}], [1]
    assert_squares(glb.load(nodes=[{"mesh": 0, "weights": [0]}]), SQUARE)
    with pytest.raises(ValueError, match="morph weights"):
        glb.load()


@pytest.mark.parametrize("lift", [0, 200])
def test_a_skinned_mesh_keeps_its_bind_pose_and_follows_its_first_joint(glb, lift):
    weights = np.array([[1, 0, 0, 0], [0.5, 0.5, 0, 0], [0, 1, 0, 0], [1, 0, 0, 0]], "f4")
    joints = np.tile(np.array([0, 1, 0, 0], "u1"), (4, 1))
    glb.primitive["attributes"] |= {"JOINTS_0": glb.add(joints), "WEIGHTS_0": glb.add(weights)}
    inverses = glb.add(np.tile(np.diag([100, 100, 100, 1]).astype("f4").ravel(), (2, 1)))
    nodes = [
        {"scale": [0.01] * 3, "children": [1, 2]},
        {"mesh": 0, "skin": 0, "translation": [7, 7, 7]},
        {"children": [3], "translation": [0, 0, lift]},
        {"translation": [0, lift, 0]},
    ]
    mesh = glb.load(nodes=nodes, skins=[{"joints": [2, 3], "inverseBindMatrices": inverses}])
    assert_squares(mesh, np.add(SQUARE, [0, 0, lift / 100]))


def test_a_buffer_may_be_embedded_as_text(glb):
    uri, glb.binary = "data:application/gltf-buffer;base64," + base64.b64encode(glb.binary).decode(), b""
    assert_squares(glb.load(buffers=[{"uri": uri}]), SQUARE)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"extensionsRequired": ["KHR_draco_mesh_compression"]}, "draco"),
        ({"extensionsRequired": ["EXT_meshopt_compression"]}, "meshopt"),
        ({"nodes": [{"mesh": 0, "extensions": {"EXT_mesh_gpu_instancing": {}}}]}, "instancing"),
        ({"buffers": [{"uri": "scene.bin"}]}, "another file"),
        ({"nodes": [{"mesh": 0, "children": [0]}]}, "own ancestor"),
        ({"nodes": [{"mesh": 5}]}, "missing or wrong"),
        ({"nodes": [{}]}, "no faces"),
        ({"bufferViews": [{"buffer": 0, "byteLength": 400}] * 2}, "missing or wrong"),
        ({"accessors": [{"componentType": 5126, "count": 10**9, "type": "VEC3"}] * 2}, "sparse"),
        ({"accessors": [{"bufferView": 0, "sparse": {}}] * 2}, "sparse"),
        ({"accessors": [{"bufferView": 0, "normalized": True}] * 2}, "quantization"),
        ({"meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "mode": 6}]}]}, "fan"),
        ({"end": -4}, "cut short"),
        ({"end": 10}, "cut short"),
    ],
)
def test_what_cannot_be_read_is_named(glb, entries, message):
    with pytest.raises(ValueError, match=message):
        glb.load(**entries)


def test_a_small_file_may_not_place_a_huge_scene(glb):
    glb.primitive["attributes"]["POSITION"] = glb.add(np.zeros((100_000, 3), "f4"))
    with pytest.raises(ValueError, match="limit"):
        glb.load(nodes=[{"mesh": 0}] * 1001, scenes=[{"nodes": list(range(1001))}])


def test_an_index_may_not_reach_into_the_next_part(glb):
    glb.mesh["primitives"].insert(0, glb.primitive | {"indices": glb.add(np.array([[0], [1], [4]], "u1"))})
    with pytest.raises(ValueError, match="index 4"):
        glb.load()
