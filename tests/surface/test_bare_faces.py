import pytest
import torch

import geomops
from tests.meshes import bowl
from tests.support import assert_close

FUNCTIONS = """
    laplacian laplacian_loss laplacian_smooth taubin_smooth face_normals face_areas vertex_areas vertex_normals
    edge_length_loss normal_consistency_loss
"""


@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_bare_faces_stand_in_for_a_topology(name):
    """The bowl's last vertex is in no face, so the count must come from the vertices."""
    vertices, faces = bowl()
    expected = getattr(geomops, name)(vertices, geomops.Topology(faces, len(vertices)))
    for api in geomops, geomops.reference:
        if name in api.__all__:
            assert_close(getattr(api, name)(vertices, faces), expected)


def test_bare_faces_can_be_sampled_and_make_a_matrix():
    vertices, faces = torch.eye(3), [[0, 1, 2]]
    assert_close(geomops.sample_surface(vertices, faces, 5).points.sum(1), torch.ones(5))
    assert_close(geomops.LaplacianMatrix(faces)(vertices), 1.5 * vertices - 0.5)
