import math

import pytest
import torch

import geomops
from tests.support import assert_close


@pytest.mark.parametrize(("subdivisions", "volume"), [(0, 2.53615), (4, 4 / 3 * math.pi)])
def test_an_icosphere_is_a_closed_unit_sphere_that_faces_out(subdivisions, volume):
    vertices, faces = geomops.icosphere(subdivisions, dtype=torch.float64)
    assert (len(vertices), len(faces)) == (10 * 4**subdivisions + 2, 20 * 4**subdivisions)
    assert_close(vertices.norm(dim=1), torch.ones(len(vertices)), 1e-15)
    cones = torch.linalg.det(vertices[faces]) / 6
    assert cones.min() > 0 and cones.sum() == pytest.approx(volume, rel=3e-3)
    sides = set(zip(faces.flatten().tolist(), faces.roll(1, 1).flatten().tolist(), strict=True))
    assert len(sides) == faces.numel() and sides == {(b, a) for a, b in sides}
    assert torch.equal(geomops.icosphere(subdivisions + 1)[0][: len(vertices)], vertices.float())


def test_too_many_subdivisions_are_refused():
    with pytest.raises(ValueError, match="at most 10"):
        geomops.icosphere(11)
