import numpy as np
import pytest
import torch

import geomops
from geomops import files, load_mesh, save_mesh
from geomops.cli.main import main
from geomops.shapes import blob

from .meshes import box_distance, cube
from .support import assert_close

pytest.importorskip("trimesh")

POSITIONS = [[9, 9, 9], [0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0.5, 0.5, 1], [7, 7, 7]]
FACES = [[1, 2, 5], [2, 3, 5], [3, 4, 5], [4, 1, 5]]
VERTEX_LINES = "".join(f"v {x} {y} {z}\n" for x, y, z in POSITIONS)
CLEAN = VERTEX_LINES + "f 2 3 6\nf 3 4 6\nf 4 5 6\nf 5 2 6\n"
PLY_HEADER = "ply\nformat ascii 1.0\nelement vertex 7\nproperty float x\nproperty float y\n"
PLY_HEADER += "property float z\nelement face 4\nproperty list uchar int vertex_indices\n"
ROWS = VERTEX_LINES.replace("v ", "")
AS_SAVED = {
    "clean.obj": CLEAN.encode(),
    "WINDOWS.OBJ": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "old_mac.obj": CLEAN.replace("\n", "\r").encode(),
    "comment.obj": "# Modèle f 1 2 3\n".encode("latin-1") + CLEAN.replace("6\n", "6 # side\n").encode(),
    "spaces.obj": CLEAN.replace(" ", "\t").replace("\nf", "\n  f").replace("f\t3", "f \\\n3").encode(),
    "colours.obj": (VERTEX_LINES.replace("\n", " 0.1 0.2 0.3\n") + CLEAN[len(VERTEX_LINES) :]).encode(),
    "relative.obj": (VERTEX_LINES + "f -6 -5 -2\nf -5 -4 -2\nf -4 -3 -2\nf -3 -6 -2\n").encode(),
    "materials.obj": (
        f"mtllib gone.mtl\no a\n{VERTEX_LINES}vt 0 0\nvt 1 1\nvn 0 0 1\ng top\nusemtl red\nf 2/1/1 3/1/1 6/1/1\n"
        "usemtl blue\ns 1\nf 3/2 4/2 6/2\no b\nusemtl red\nf 4//1 5//1 6//1\nl 1 2\nf 5 2 6\n"
    ).encode(),
    "text.ply": (
        PLY_HEADER + "end_header\n" + ROWS + "".join(f"3 {a} {b} {c}\n" for a, b, c in FACES)
    ).encode(),
    "seams.ply": (
        PLY_HEADER
        + "property list uchar float texcoord\nend_header\n"
        + ROWS
        + "".join(f"3 {a} {b} {c} 6 0 .{a} 1 .{b} 1 .{a}\n" for a, b, c in FACES)
    ).encode(),
    "text.off": (
        "OFF\n# comment\n7 4 0\n" + ROWS + "".join(f"3 {a} {b} {c}\n" for a, b, c in FACES)
    ).encode(),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_files_as_people_save_them_keep_their_order(tmp_path, name):
    (tmp_path / name).write_bytes(AS_SAVED[name])
    vertices, faces = load_mesh(tmp_path / name)
    assert (vertices.tolist(), faces.tolist()) == (POSITIONS, FACES)


@pytest.mark.parametrize("with_triangles", [False, True])
def test_quads_are_split(tmp_path, with_triangles):
    (tmp_path / "quads.obj").write_text((CLEAN if with_triangles else VERTEX_LINES) + "f 5 4 3 2\n")
    vertices, faces = load_mesh(tmp_path / "quads.obj")
    assert vertices.tolist() == POSITIONS
    assert geomops.face_normals(vertices, geomops.Topology(faces, 7))[-2:].tolist() == [[0, 0, -1]] * 2
    assert geomops.MeshSDF(vertices, faces).is_closed == with_triangles


BROKEN = {
    "empty.obj": (b"", "no faces"),
    "points.obj": (VERTEX_LINES.encode(), "no faces"),
    "zero.obj": ((VERTEX_LINES + "f 0 1 2\n").encode(), "count from 1"),
    "beyond.obj": ((VERTEX_LINES + "f 1 2 8\n").encode(), "index 7"),
    "interleaved.obj": ((VERTEX_LINES + "f -1 -2 -3\n").encode() * 2, "relative"),
    "nan.obj": (CLEAN.replace("0.5 1", "nan 1").encode(), "vertex 5"),
    "commas.obj": (CLEAN.replace(".", ",").encode(), "commas.obj"),
    "short_vertex.obj": (CLEAN.replace("v 1 1 0", "v 1 1").encode(), "short_vertex.obj"),
    "cut.obj": (CLEAN[:-3].encode(), "cut.obj"),
    "cut.ply": (AS_SAVED["text.ply"][:-16], "cut.ply"),
    "cut.off": (AS_SAVED["text.off"][:-16], "cut.off"),
    "scene.fbx": (b"", "extension"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_files_name_the_cause(tmp_path, name):
    (tmp_path / name).write_bytes(BROKEN[name][0])
    with pytest.raises(ValueError, match=BROKEN[name][1]):
        load_mesh(tmp_path / name)


@pytest.mark.parametrize("extension", ["obj", "PLY", "off", "glb", "stl"])
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_saving_keeps_every_digit(tmp_path, extension, scale):
    vertices, faces = blob(1)
    vertices = torch.cat([vertices, vertices[:2]]) * scale
    save_mesh(tmp_path / f"mesh.{extension}", vertices, faces)
    loaded, triangles = load_mesh(tmp_path / f"mesh.{extension}")
    assert torch.equal(loaded[triangles], vertices[faces])
    assert extension == "stl" or (torch.equal(loaded, vertices) and torch.equal(triangles, faces))


@pytest.mark.parametrize(("name", "count"), [("spot.obj", 2930), ("stanford-bunny.obj", 35947)])
def test_real_files_keep_their_vertices(data_file, name, count):
    lines = [line.split()[1:] for line in data_file(name).read_text().splitlines() if line.startswith("v ")]
    assert len(lines) == count
    assert load_mesh(data_file(name), dtype=torch.float64)[0].tolist() == [
        list(map(float, line)) for line in lines
    ]


def test_the_sdf_command_on_a_mesh_far_from_the_origin(tmp_path, capsys):
    vertices, faces = cube(torch.float64)
    save_mesh(tmp_path / "cube.obj", vertices + 4e6 + 0.1, faces)
    output, picture = tmp_path / "out.npz", tmp_path / "slice.png"
    assert (
        main(
            [
                "sdf",
                str(tmp_path / "cube.obj"),
                "-o",
                str(output),
                "--resolution",
                "12",
                "--slice",
                str(picture),
            ]
        )
        == 0
    )
    values, grid = geomops.load_sdf(output)
    assert_close(values, box_distance(grid.points(dtype=torch.float64) - 4e6 - 0.1))
    assert sorted(np.load(output)) == ["format_version", "lower", "upper", "values"]
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.obj", "-o", "out.npz"], "missing.obj"),
        (["cube.obj", "-o", "out.npz", "--resolution", "99999"], "GB"),
        (["cube.obj", "-o", "out.npz", "--resolution", "1"], "at least 2"),
        (["cube.obj", "-o", "no/out.npz"], "folder that exists"),
        (["cube.obj", "-o", "cube.obj"], "different files"),
        (["cube.obj", "-o", "out.npz", "--resolution", "3"], "interrupted"),
    ],
)
def test_a_failed_command_says_why_and_leaves_the_old_file(tmp_path, monkeypatch, capsys, arguments, message):
    def interrupt(file, **arrays):
        file.write(b"half")
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(files.np, "savez", interrupt)
    save_mesh("cube.obj", *cube())
    (tmp_path / "out.npz").write_text("old")
    assert main(["sdf", *arguments]) != 0
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cube.obj", "out.npz"]
    assert (tmp_path / "out.npz").read_text() == "old"


def test_the_demo_and_info_commands(tmp_path, capsys):
    assert main(["demo", "-o", str(tmp_path / "demo.png")]) == main(["info"]) == 0
    printed = capsys.readouterr().out
    assert all(
        word in printed for word in ("soft_argmax", "laplacian", "spiral_conv", "mesh_sdf", "CPU kernels")
    )
    assert (tmp_path / "demo.png").stat().st_size > 50_000
