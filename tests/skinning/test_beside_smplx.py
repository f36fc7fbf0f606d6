"""Runs both columns of the smplx table in docs/migration.md, on generated model files."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import geomops
from tests.support import assert_close

from .bodies import model_arrays

PAGE = Path(__file__).parents[2] / "docs" / "migration.md"
VERTICES = 53


def model_files(folder, directions):
    def hands(*sides):
        shapes = {"components": (45, 45), "mean": (45,)}
        return {
            f"hands_{name}{side}": torch.randn(shapes[name]).numpy() / 4 for name in shapes for side in sides
        }

    landmarks = {"lmk_faces_idx": np.zeros(51, np.int64), "lmk_bary_coords": np.full((51, 3), 1 / 3)}
    files = {
        "smpl_file": model_arrays(24, VERTICES, 10),
        "smplx_file": model_arrays(55, VERTICES, directions) | hands("l", "r") | landmarks,
        "mano_file": model_arrays(16, VERTICES, 10) | hands(""),
    }
    paths = {name: str(folder / f"{name}.{'npz' if name == 'smplx_file' else 'pkl'}") for name in files}
    np.savez(paths["smplx_file"], **files.pop("smplx_file"))
    for name, arrays in files.items():
        Path(paths[name]).write_bytes(pickle.dumps(arrays))
    return paths


@pytest.mark.parametrize("directions", [400, 20])
def test_the_rows_of_the_migration_page(tmp_path, monkeypatch, directions):
    smplx, roma = pytest.importorskip("smplx"), pytest.importorskip("roma")
    # smplx adds vertices of fixed indices to its joints, which these small meshes must have.
    for model, indices in smplx.vertex_ids.vertex_ids.items():
        monkeypatch.setitem(
            smplx.vertex_ids.vertex_ids, model, {name: i % VERTICES for name, i in indices.items()}
        )
    sizes = {"betas": 10, "expression": 10, "body_pose": 69, "left_hand": 45, "right_hand": 45, "hand_pca": 6}
    sizes |= dict.fromkeys(("global_orient", "transl", "jaw", "left_eye", "right_eye", "vectors"), 3)
    leaves = {name: torch.randn(2, size) / 2 for name, size in (sizes | {"six_d": 144}).items()}
    names = {
        **{name: x.requires_grad_() for name, x in leaves.items()},
        **{
            name: getattr(smplx.lbs, name)
            for name in ("vertices2joints", "batch_rodrigues", "batch_rigid_transform")
        },
        **{name: getattr(geomops, name) for name in ("axis_angle_to_matrix", "kinematic_chain")},
        **model_files(tmp_path, directions),
        "smplx": smplx,
        "roma": roma,
        "BodyModel": geomops.nn.BodyModel,
        "cat": lambda *parts: torch.cat(parts, -1),
        "regressor": (torch.rand(17, VERTICES) - 0.9).relu(),
        "rest_joints": torch.randn(2, 24, 3),
        "parents": (torch.arange(24) - 1) // 2,
    }
    section = PAGE.read_text("utf-8").partition("## smplx")[2]
    exec(re.search(r"`(R = .*?)`", section).group(1), names)

    def with_gradients(code):
        found = eval(code, names)
        found = found if isinstance(found, tuple) else (found,)
        loss = sum((x * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in found)
        return found, torch.autograd.grad(
            loss, list(leaves.values()), retain_graph=True, materialize_grads=True
        )

    compared = 0
    for theirs, ours in re.findall(r"^\| `(.*)` \| `(.*)` \|$", section, flags=re.MULTILINE):
        if re.match(r"\w+ = ", theirs):
            exec(theirs, names)
            names["list_of_vertices"] = names["smpl"].vertex_joint_selector.extra_joints_idxs
            exec(ours, names)
        else:
            assert_close(with_gradients(ours), with_gradients(theirs), 1e-4)
            compared += 1
    assert compared == 9
