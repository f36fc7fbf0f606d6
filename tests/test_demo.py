import pytest
import torch

import geomops
from geomops.cli.main import main

from .meshes import cube, unwelded


@pytest.fixture(autouse=True)
def _needs_extras():
    pytest.importorskip("trimesh")
    pytest.importorskip("matplotlib")


def test_the_demo_passes_where_faces_tie_for_the_closest(tmp_path, capsys):
    """Most points are closest to an edge or corner of this cube, of which each face has its own copy."""
    geomops.save_mesh(tmp_path / "soup.obj", *unwelded(*cube()))
    assert main(["demo", str(tmp_path / "soup.obj"), "-o", str(tmp_path / "demo.png")]) == 0
    assert "speed-up" not in capsys.readouterr().out


def test_the_demo_fails_on_a_wrong_gradient(tmp_path, monkeypatch):
    right = geomops.MeshSDF.update
    monkeypatch.setattr(geomops.MeshSDF, "update", lambda sdf, x: right(sdf, torch.lerp(x.detach(), x, 0.5)))
    assert main(["demo", "-o", str(tmp_path / "demo.png")]) != 0
