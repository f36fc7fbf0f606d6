import stat
import struct

import numpy as np
import pytest
import torch

import geomops
from geomops import load_mesh, save_mesh
from geomops.cli.main import main
from geomops.shapes import blob
from tests.meshes import box_distance, cube, unwelded
from tests.support import assert_close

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
TEXT_PLY, TEXT_OFF = AS_SAVED["text.ply"], AS_SAVED["text.off"]
AS_SAVED |= {
    "backslash.obj": ("# from C:\\scans\\\n" + CLEAN.replace("v 1 1", "g part\\\nv 1 1")).encode(),
    "some_colours.obj": CLEAN.replace("9 9 9", "9 9 9 1").replace("1 1 0", "1 1 0 .1 .2 .3").encode(),
    "two_corners.obj": (CLEAN + "f 1 2\n").encode(),
    "latin1.ply": TEXT_PLY.replace(b"element vertex", b"comment caf\xe9 end_header\nelement vertex"),
    "old_mac.ply": TEXT_PLY.replace(b"format", b"comment \xe9\nformat").replace(b"\n", b"\r"),
    "windows.ply": b"\xef\xbb\xbf" + TEXT_PLY.replace(b"\n", b" \r\n"),
    "blank_lines.ply": TEXT_PLY.replace(b"\n", b"\n\n"),
    "named.off": b"# Exported as OFF\n" + 40 * b"#" + b"\n# 2024 10 09\n" + TEXT_OFF,
    "modelnet.off": TEXT_OFF.replace(b"\n# comment\n", b""),
    "colours.off": b"COFF 7 4\n" + TEXT_OFF.partition(b"7 4 0\n")[2].replace(b"\n", b" 255 0 0 255\r\n"),
}
SOLID = "solid a\nfacet normal 0 0 1\nouter loop\nvertex 0 0 0\nvertex 1 0 0\nvertex 1 1 0\n"
SOLID += "endloop\nendfacet\nendsolid a\n"
BINARY_STL = struct.pack("<80sI12fH", b"solid a", 1, 0, 0, 1, 0, 0, 0, 1, 0, 0, 1, 1, 0, 0)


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
    "before_first.obj": ((VERTEX_LINES + "f -1 -2 -8\n").encode() * 2, "relative index -8"),
    "nan.obj": (CLEAN.replace("0.5 1", "nan 1").encode(), "vertex 5"),
    "commas.obj": (CLEAN.replace(".", ",").encode(), "commas.obj.*0,5"),
    "short_vertex.obj": (CLEAN.replace("v 1 1 0", "v 1 1").encode(), "short_vertex.obj.*missing.*v lines"),
    "cut.obj": (CLEAN[:-3].encode(), "cut.obj.*cut short"),
    "cut.ply": (AS_SAVED["text.ply"][:-16], "cut.ply.*cut short"),
    "cut.off": (AS_SAVED["text.off"][:-16], "cut.off.*cut short"),
    "fraction.obj": ((VERTEX_LINES + "f 1 2.5 3\n").encode(), "2.5"),
    "commas.off": (TEXT_OFF.replace(b"0.5", b"0,5"), "0,5"),
    "nan.off": (TEXT_OFF.replace(b"0.5 1", b"nan 1"), "vertex 5"),
    "last_face.off": (TEXT_OFF[:-3], "cut short"),
    "header.off": (b"OFF\n", "cut short"),
    "cloud.off": (b"OFF\n1 0 0\n0 0 0\n", "no faces"),
    "continued.obj": ((VERTEX_LINES + "f 1 2 3 \\\n").encode(), "cut short"),
    "utf16.obj": (CLEAN.encode("utf-16"), "UTF-16"),
    "huge.obj": (CLEAN.replace("9 9 9", "1e99 9 9").encode(), "too large for torch.float32"),
    "negative.off": (AS_SAVED["text.off"].replace(b"3 1 2 5", b"3 1 2 -1"), "negative index"),
    "short_face.off": (AS_SAVED["text.off"].replace(b"3 1 2 5", b"3 1 2"), "face 0 has too few"),
    "binary.off": (b"OFF BINARY\n\0\0\0\7", "binary"),
    "promises.off": (b"OFF\n999999999999 1 0\n0 0 0\n", "cut short"),
    "promises.ply": (AS_SAVED["text.ply"].replace(b"vertex 7", b"vertex 999999999999"), "cut short"),
    "miscounted.ply": (AS_SAVED["text.ply"].replace(b"face 4", b"face 3"), "more data"),
    "fraction.ply": (AS_SAVED["text.ply"].replace(b"3 1 2 5", b"3 1 2.5 5"), "whole number"),
    "type.ply": (AS_SAVED["text.ply"].replace(b"float y", b"real y"), "line 5"),
    "strips.ply": (AS_SAVED["text.ply"].replace(b"element face", b"element tristrips"), "strips"),
    "cloud.ply": (AS_SAVED["text.ply"].replace(b"face 4", b"face 0")[:-32], "no faces"),
    "no_endsolid.stl": (SOLID.encode()[:-12], "cut short"),
    "second_solid.stl": ((2 * SOLID).encode()[:-40], "cut short"),
    "lost_vertex.stl": (SOLID.replace("vertex 0 0 0\n", "").encode(), "vertices"),
    "many.stl": ((2001 * SOLID).encode(), "limit"),
    "cut.stl": (BINARY_STL[:-1], "cut short"),
    "padded.stl": (BINARY_STL + b"\0\0", "2 bytes follow"),
    "page.stl": (b"<html>Not found</html>", "neither"),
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
    loaded, triangles = load_mesh(tmp_path / f"mesh.{extension}", weld=False)
    assert torch.equal(loaded[triangles], vertices[faces])
    assert extension == "stl" or (torch.equal(loaded, vertices) and torch.equal(triangles, faces))


@pytest.mark.parametrize("extension", ["obj", "ply", "off", "glb", "stl"])
def test_survey_coordinates_are_saved_exactly_or_not_at_all(tmp_path, extension):
    (vertices, faces), path = cube(torch.float64), tmp_path / f"site.{extension}"
    save_mesh(path, vertices + 1000.1, geomops.Topology(faces))
    if extension in ("obj", "off"):
        save_mesh(path, vertices + 5.4e6 + 0.1, faces)
        assert torch.equal(load_mesh(path, dtype=torch.float64)[0], vertices + 5.4e6 + 0.1)
    else:
        with pytest.raises(ValueError, match=r"float32, which would move vertices by 0\.1 "):
            save_mesh(path, vertices + 5.4e6 + 0.1, faces)


def test_relative_indices_count_back_from_the_vertices_read_so_far(tmp_path):
    (tmp_path / "parts.obj").write_text(2 * (VERTEX_LINES + "f -3 -2 1\n"))
    assert load_mesh(tmp_path / "parts.obj")[1].tolist() == [[4, 5, 0], [11, 12, 0]]


@pytest.mark.parametrize("order", ["<", ">"])
@pytest.mark.parametrize(("line_end", "tail"), [("\n", b"\n"), ("\r\n", b""), ("\r", b"")])
@pytest.mark.parametrize("sizes", [(3, 3), (4, 3, 5), (3, 4), (4, 3)])
def test_binary_ply_of_any_layout_is_read_whole_or_not_at_all(tmp_path, order, line_end, tail, sizes):
    points = [[4e6 + 0.1 + x, y, 0.1] for x, y in ((0, 0), (2, 0), (3, 1), (2, 2), (0, 2))]
    header = [
        f"ply\nformat binary_{'little' if order == '<' else 'big'}_endian 1.0",
        "element camera 1\nproperty uchar lens\nelement vertex 5\nproperty short id",
        *(f"property double {axis}" for axis in "zyx"),
        f"element face {len(sizes)}\nproperty uchar red\nproperty list ushort uint vertex_index",
        "property list uchar float texcoord\nend_header\n",
    ]
    body = b"\n" + b"".join(struct.pack(order + "h3d", 7, *point[::-1]) for point in points)
    body += b"".join(struct.pack(f"{order}BH{n}IB{n}f", 9, n, *range(n), n, *[0.5] * n) for n in sizes)
    content, path = "\n".join(header).replace("\n", line_end).encode() + body, tmp_path / "mesh.ply"
    path.write_bytes(content + tail)
    vertices, faces = load_mesh(path, dtype=torch.float64)
    assert vertices.tolist() == points
    assert faces.tolist() == [[0, k, k + 1] for n in sizes for k in range(1, n - 1)]
    for end in range(3, len(content), 7):
        path.write_bytes(content[:end])
        with pytest.raises(ValueError, match="cut short"):
            load_mesh(path)


def write_polygons(path, vertices, polygons):
    rows = [" ".join(map(repr, vertex)) for vertex in vertices.tolist()]
    if path.suffix == ".obj":
        lines = [f"v {row}" for row in rows] + ["f " + " ".join(str(i + 1) for i in p) for p in polygons]
    else:
        header = PLY_HEADER.replace("7", str(len(rows))).replace("face 4", f"face {len(polygons)}")
        lines = [header + "end_header" if path.suffix == ".ply" else f"OFF\n{len(rows)} {len(polygons)} 0"]
        lines += rows + [" ".join(map(str, (len(p), *p))) for p in polygons]
    path.write_text("\n".join(lines))


@pytest.mark.parametrize("extension", ["obj", "ply", "off"])
def test_concave_polygons_are_covered_exactly_and_in_order(tmp_path, extension):
    pytest.importorskip("mapbox_earcut")
    dart = torch.tensor([[0, 0], [2, 1], [4, 0], [2, 3.0]])
    ell = torch.tensor([[2, 1], [1, 1], [1, 2], [0, 2], [0, 1], [0, 0], [1, 0], [2, 0.0]])
    outlines = [shape.roll(shift, 0).double() for shape in (dart, ell) for shift in range(len(shape))]
    for size in range(4, 40):
        angles = (torch.arange(size) + torch.rand(size).double() / 2) * (2 * torch.pi / size)
        outlines.append(torch.view_as_real(torch.polar(0.1 + torch.rand(size).double(), angles)))
    frames = torch.linalg.qr(torch.randn(len(outlines), 3, 3, dtype=torch.float64))[0]
    vertices = torch.cat(
        [outline @ frame[:2] + 1000 for outline, frame in zip(outlines, frames, strict=True)]
    )
    rings = torch.arange(len(vertices)).split([len(outline) for outline in outlines])
    write_polygons(tmp_path / f"mesh.{extension}", vertices, [ring.tolist() for ring in rings])
    loaded, faces = load_mesh(tmp_path / f"mesh.{extension}", dtype=torch.float64)
    assert torch.equal(loaded, vertices)
    for outline, ring, part in zip(outlines, rings, faces.split([len(r) - 2 for r in rings]), strict=True):
        assert torch.equal(part.unique(), ring)
        corners = outline[part - ring[0]]
        areas = torch.linalg.det(corners[:, 1:] - corners[:, :1])
        shoelace = torch.linalg.det(torch.stack([outline, outline.roll(-1, 0)], 1)).sum()
        assert areas.min() >= 0
        assert_close(areas.sum(), shoelace)


def test_input_past_the_limits_is_refused(tmp_path):
    with (tmp_path / "huge.ply").open("wb") as file:
        file.truncate(2**32 + 1)
    with pytest.raises(ValueError, match="limit"):
        load_mesh(tmp_path / "huge.ply")
    saw = torch.tensor([[i, 1 + i % 2, 0] for i in range(20_000)] + [[0, -1, 0]])
    write_polygons(tmp_path / "saw.obj", saw, [range(len(saw))])
    with pytest.raises(ValueError, match="20,001 corners"):
        load_mesh(tmp_path / "saw.obj")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_the_solids_of_a_text_stl_come_in_order_with_every_digit(tmp_path, line_end):
    solids = [SOLID.replace(" a", " Pièce").replace(" 0\n", f" 400000{z}.1\n").upper() for z in range(3)]
    (tmp_path / "parts.stl").write_bytes("".join(solids).replace("\n", line_end).encode("latin-1"))
    vertices, faces = load_mesh(tmp_path / "parts.stl", dtype=torch.float64)
    assert vertices[faces][..., 2].tolist() == [[z] * 3 for z in (4000000.1, 4000001.1, 4000002.1)]


@pytest.mark.parametrize("extension", ["obj", "ply", "off", "glb", "stl"])
def test_only_formats_that_force_vertices_apart_are_welded_by_default(tmp_path, extension):
    path, soup = tmp_path / f"cube.{extension}", unwelded(*cube())
    save_mesh(path, *soup)
    for weld, count in (None, 8 if extension in ("glb", "stl") else 36), (True, 8), (False, 36):
        vertices, faces = load_mesh(path, weld=weld)
        assert len(vertices) == count
        assert torch.equal(vertices[faces].flatten(0, 1), soup[0])


@pytest.mark.parametrize(
    ("name", "count", "genus"), [("plate_holes.STL", 618, 5), ("CesiumMan.glb", 2338, 0)]
)
def test_real_files_smooth_as_one_surface(data_file, name, count, genus):
    csgraph = pytest.importorskip("scipy.sparse.csgraph")
    vertices, faces = load_mesh(data_file(name))
    topology = geomops.Topology(faces)
    adjacency = torch.zeros(count, count).index_put(tuple(topology.edges.T), torch.ones(()))
    assert csgraph.connected_components(adjacency.numpy(), directed=False)[0] == 1
    assert len(vertices) - len(topology.edges) + len(faces) == 2 - 2 * genus
    assert geomops.MeshSDF(geomops.taubin_smooth(vertices, topology), faces).is_closed


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_saving_over_a_file_keeps_its_mode(tmp_path, mode):
    path, plain = tmp_path / "cube.obj", tmp_path / "plain"
    save_mesh(path, *cube())
    plain.touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(mode)
    save_mesh(path, *cube())
    assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.parametrize(("name", "count"), [("spot.obj", 2930), ("stanford-bunny.obj", 35947)])
def test_real_files_keep_their_vertices(data_file, name, count):
    lines = [line.split()[1:] for line in data_file(name).read_text().splitlines() if line.startswith("v ")]
    assert len(lines) == count
    assert load_mesh(data_file(name), dtype=torch.float64)[0].tolist() == [
        list(map(float, line)) for line in lines
    ]


def test_a_batch_of_fields_is_saved_with_its_grid(tmp_path):
    values = torch.randn(2, 3, 4).half()
    geomops.save_sdf(tmp_path / "fields.npz", values, geomops.Grid((0, -1), (2, 5), (3, 4)))
    loaded, grid = geomops.load_sdf(tmp_path / "fields.npz")
    assert loaded.dtype == torch.float32 and torch.equal(loaded, values.float())
    assert [axis.tolist() for axis in grid.axes()] == [[0, 1, 2], [-1, 1, 3, 5]]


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
    monkeypatch.setattr(np, "savez", interrupt)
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
