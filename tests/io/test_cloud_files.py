"""load_points, and the compare command, on files written here by hand."""

import json
import struct

import numpy as np
import pytest
import torch

import geomops
from geomops.cli.main import main
from tests.meshes import cube

POINTS = [[0.5, 1, 2], [3, 4, -5]]
NORMALS = [[0, 0, 1], [0, -1, 0]]


def ply(form, properties, body, after=""):
    lines = "".join(f"property {name}\n" for name in properties)
    return f"ply\nformat {form} 1.0\nelement vertex 2\n{lines}{after}end_header\n".encode() + body


XYZ, NXYZ = ([f"float {prefix}{axis}" for axis in "xyz"] for prefix in ("", "n"))
FILES = {
    "plain.ply": (ply("ascii", XYZ, b"0.5 1 2\n3 4 -5\n"), None),
    "no_faces.ply": (
        ply(
            "ascii",
            XYZ + NXYZ,
            b"0.5 1 2 0 0 1\n3 4 -5 0 -1 0\n",
            "element face 0\nproperty list uchar int vertex_indices\n",
        ),
        NORMALS,
    ),
    "zero_normals.ply": (ply("ascii", XYZ + NXYZ, b"0.5 1 2 0 0 0\n3 4 -5 nan nan nan\n"), None),
    "big_endian.PLY": (
        ply(
            "binary_big_endian",
            ["uchar red", *(f"double normal_{axis}" for axis in "xyz"), *XYZ],
            b"".join(struct.pack(">B3d3f", 7, *n, *p) for p, n in zip(POINTS, NORMALS, strict=True)),
        ),
        NORMALS,
    ),
    "coloured.obj": (b"v 0.5 1 2 1 0 0\nv 3 4 -5 0 1 0\n", None),
    "in_turn.obj": (b"v 0.5 1 2\nvn 0 0 1\nv 3 4 -5\nvn 0 -1 0\n", NORMALS),
    "paired.obj": (b"v 0.5 1 2\nv 3 4 -5\nvn 0 -1 0\nvn 0 0 1\nf 1//2 2/1/1 -1//-2\n", NORMALS),
    "plain.xyz": (b"# a scan\n0.5 1 2\n\n3\t4 -5", None),
    "normals.xyz": (b"//X,Y,Z,Nx,Ny,Nz\r\n0.5,1,2,0,0,1\r\n3,4,-5,0,-1,0\r\n", NORMALS),
    "colours.xyz": (b"x;y;z;r;g;b\n0,5;1;2;255;0;0\n3;4;-5;0;128;0\n", None),
    "spreadsheet.xyz": (b'"X (m)","Y (m)","Z (m)",\n"0.5","1","2",\n,,,\n3,4,-5,\n', None),
    "plain.npy": (np.asfortranarray(POINTS, ">f4"), None),
    "normals.npy": (np.hstack([POINTS, NORMALS]), NORMALS),
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, content) if isinstance(content, np.ndarray) else path.write_bytes(content)
    return path


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_its_points_and_normals(tmp_path, name):
    content, normals = FILES[name]
    found = geomops.load_points(write(tmp_path / name, content))
    assert found.points.dtype == torch.float32 and found.points.tolist() == POINTS
    assert (None if found.normals is None else found.normals.tolist()) == normals


def test_a_vertex_on_a_crease_gets_the_mean_of_its_normals(tmp_path):
    path = write(tmp_path / "crease.obj", b"v 0 0 0\nv 1 0 0\nvn 1 0 0\nvn 0 1 0\nf 1//1 1//2 1//2 2//2\n")
    assert np.allclose(geomops.load_points(path).normals.numpy(), [[0.5**0.5, 0.5**0.5, 0], [0, 1, 0]])


def test_survey_coordinates_keep_their_digits(tmp_path):
    path = write(tmp_path / "survey.xyz", b"450000.123 5400000.456 3.5\n")
    assert geomops.load_points(path, dtype=torch.float64).points.tolist() == [[450000.123, 5400000.456, 3.5]]


BAD_FILES = {
    "cut.ply": (ply("binary_little_endian", XYZ, bytes(20)), "cut short"),
    "flat.ply": (ply("ascii", XYZ[:2], b"1 2\n3 4\n"), "x, y and z"),
    "cut.obj": (b"v 1 2 3\nv 1 2", "cut short"),
    "stray.obj": (b"v 1 2 3\nvn 0 0 1\nf 1//1 1//2 1//1\n", "does not hold"),
    "empty.obj": (b"", "no points"),
    "empty.xyz": (b"", "no points"),
    "ragged.xyz": (b"1 2 3\n4 5\n", "columns"),
    "commas.xyz": (b"0,5 1,5 2,5\n", "malformed"),
    "swapped.xyz": (b"x z y\n1 2 3\n", "malformed"),
    "nan.xyz": (b"1 2 3\n4 nan 6\n", "point 1 is"),
    "huge.xyz": (b"1 2 1e60\n", "too large"),
    "volume.npy": (np.zeros((2, 3, 3)), "table"),
    "objects.npy": (np.array([[None] * 3]), "allow_pickle"),
    "empty.npy": (b"", ""),
    "scan.las": (b"", "must be one of"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named(tmp_path, name):
    content, reason = BAD_FILES[name]
    with pytest.raises(ValueError, match=f"{name}.*{reason}"):
        geomops.load_points(write(tmp_path / name, content))


def compare(capsys, *arguments):
    status = main(["compare", *map(str, arguments), "--samples", "2000"])
    return status, *capsys.readouterr()


def save_cube(path, side):
    pytest.importorskip("trimesh")
    vertices, faces = cube(torch.float64)
    path.parent.mkdir(parents=True, exist_ok=True)
    geomops.save_mesh(path, (vertices - 0.5) * side, faces)
    return path


def test_two_files_give_a_table_json_and_a_picture(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    files = save_cube(tmp_path / "small.stl", 2), save_cube(tmp_path / "large.ply", 4)
    status, text, _ = compare(capsys, *files, "--json", "--picture", tmp_path / "errors.png")
    figures = json.loads(text)
    expected = {"accuracy": 1, "hausdorff": 3**0.5, "f_score": 0, "iou": 1 / 8, "threshold": 0.04 * 3**0.5}
    assert status == 0 and {key: figures[key] for key in expected} == pytest.approx(expected, rel=0.02)
    assert (tmp_path / "errors.png").stat().st_size > 10_000
    table = dict(map(str.split, compare(capsys, *files, "--threshold", 1.1)[1].splitlines()))
    assert table["precision"] == "1" and float(table["chamfer"]) == pytest.approx(
        figures["chamfer"], rel=1e-4
    )


def test_the_default_threshold_ignores_unused_vertices(tmp_path, capsys):
    path = write(tmp_path / "stray.obj", b"v 0 0 0\nv 3 0 0\nv 0 4 0\nv 99 99 99\nf 1 2 3\n")
    assert json.loads(compare(capsys, path, path, "--json")[1])["threshold"] == pytest.approx(0.05)


def test_folders_are_matched_by_name_and_every_gap_is_reported(tmp_path, capsys):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    save_cube(ours / "cube.obj", 2), save_cube(theirs / "cube.off", 4)
    write(ours / "scans/1.0.xyz", b"0 0 0\n"), write(theirs / "scans/1.0.obj", b"v 0 3 4\n")
    write(ours / "notes.txt", b""), write(ours / "._cube.obj", b"")
    status, text, errors = compare(capsys, ours, theirs, "--json")
    report = json.loads(text)
    assert (status, errors, list(report["pairs"])) == (0, "", ["cube", "scans/1.0"])
    assert report["mean"]["accuracy"] == pytest.approx(3) and report["pairs"]["scans/1.0"]["iou"] is None
    assert (report["pairs_in_mean"]["accuracy"], report["pairs_in_mean"]["iou"]) == (2, 1)

    write(theirs / "missing.xyz", b"0 0 0\n"), write(ours / "extra.xyz", b"0 0 0\n")
    write(ours / "broken.ply", b"ply\n"), write(theirs / "broken.xyz", b"0 0 0\n")
    for path in ours / "twice.obj", ours / "twice.stl", theirs / "twice.obj":
        save_cube(path, 1)
    status, text, errors = compare(capsys, ours, theirs)
    assert status == 1 and text.count("FAILED") == 4 and "2 of 6" in text
    for part in "broken.ply", "ours has no file named missing", "theirs has no file named extra", "twice.stl":
        assert part in errors
    assert errors.endswith("the means leave out broken, extra, missing, twice\n")


def test_bad_arguments_give_one_line(tmp_path, capsys):
    cloud = write(tmp_path / "cloud.xyz", b"0 0 0\n")
    (tmp_path / "empty").mkdir()
    for arguments, message in (
        ((cloud, tmp_path / "none.ply"), "none.ply does not exist"),
        ((cloud, tmp_path), "two files or two folders"),
        ((tmp_path / "empty",) * 2, "holds a mesh or cloud"),
        ((cloud, cloud, "--threshold", -1), "--threshold"),
        ((cloud, write(tmp_path / "flat.xyz", b"0 0\n")), "flat.xyz: predicted has 3 coordinates"),
    ):
        status, text, errors = compare(capsys, *arguments)
        assert (status, text, errors.count("\n")) == (1, "", 1) and message in errors


@pytest.mark.parametrize("cell", [b"#N/A", b"#DIV/0!", b"#NAME?"])
def test_a_spreadsheets_failed_cell_is_no_comment(tmp_path, cell):
    with pytest.raises(ValueError, match="missing or malformed"):
        geomops.load_points(write(tmp_path / "sheet.xyz", b"1,2,3\n" + cell + b",5,6\n7,8,9\n"))
