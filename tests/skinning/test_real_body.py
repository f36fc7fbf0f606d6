"""Anny, an openly licensed human with 104 bones. Its first use builds a cache, in a minute and 2 GB."""

import pytest
import torch

import geomops
from tests.support import TOLERANCE, assert_close

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize(("method", "annys_method"), [("linear", "lbs"), ("dual_quaternion", "dqs")])
def test_a_model_of_annys_arrays_gives_annys_posed_vertices(device_backend, method, annys_method):
    anny, roma = pytest.importorskip("anny"), pytest.importorskip("roma")
    source = anny.Anny(skinning_method=annys_method)
    parents, count = source.bone_parents, source.bone_count
    phenotypes = {name: torch.rand(2, dtype=torch.float64) for name in source.phenotype_labels}
    motions = torch.eye(4, dtype=torch.float64).repeat(2, count, 1, 1)
    motions[..., :3, :3] = roma.rotvec_to_rotmat(0.15 * torch.randn(2, count, 3, dtype=torch.float64))
    motions[:, 0, :3, 3] = torch.randn(2, 3)
    expected = source(motions, phenotypes)

    # Anny's bones have frames of their own. Ours turn about the world's axes, relative to the parent.
    rest, posed = expected["rest_bone_poses"], expected["bone_poses"]
    turns = posed[..., :3, :3] @ rest[..., :3, :3].mT
    inputs = {
        "betas": source.get_phenotype_blendshape_coefficients(**phenotypes),
        "rotations": torch.cat([turns[:, :1], turns[:, parents[1:]].mT @ turns[:, 1:]], 1),
        "translation": posed[:, 0, :3, 3] - rest[:, 0, :3, 3],
    }
    weights = torch.zeros(len(source.template_vertices), count, dtype=torch.float64)
    model = geomops.nn.BodyModel(
        source.template_vertices,
        source.blendshapes.movedim(0, -1),
        joint_template=source.template_bone_heads,
        joint_dirs=source.bone_heads_blendshapes.movedim(0, -1),
        parents=parents,
        weights=weights.scatter_add(1, source.vertex_bone_indices, source.vertex_bone_weights),
        method=method,
    ).to(device_backend.device)
    coco = anny.KeypointsRegressor.coco(source)
    keypoints = model.keypoints(coco.regression_weights)
    for dtype, tolerance in (torch.float64, 1e-7), (torch.float32, 2e-6):
        given = {name: device_backend.tensor(x, dtype) for name, x in inputs.items()}
        assert_close(model(**given).vertices, expected["vertices"], tolerance)
        assert_close(model.joints(**given), posed[..., :3, 3], tolerance)
        # Under dual quaternions, an ear is a sum over 4,105 posed vertices, which float32 rounds more.
        is_long_sum = method == "dual_quaternion" and dtype == torch.float32
        assert_close(keypoints(**given), coco(expected), TOLERANCE[dtype] if is_long_sum else tolerance)
