"""Generated body models, and the SMPL paper's formula for them, written without geomops."""

import numpy as np
import torch

from geomops.nn import BodyModel


def skew(vectors):
    return torch.linalg.cross(
        torch.eye(3).to(vectors).expand(*vectors.shape[:-1], 3, 3),
        vectors.unsqueeze(-2).expand(*vectors.shape[:-1], 3, 3),
    )


def model_arrays(joints=6, count=40, betas=4):
    parents = [2**32 - 1, *(int(torch.randint(joint, ())) for joint in range(1, joints))]
    arrays = {
        "v_template": torch.randn(count, 3),
        "shapedirs": 0.1 * torch.randn(count, 3, betas),
        "posedirs": 0.02 * torch.randn(count, 3, 9 * (joints - 1)),
        "J_regressor": torch.nn.functional.normalize((torch.randn(joints, count) - 1).relu(), 1),
        "weights": (4 * torch.randn(count, joints).double()).softmax(1),
    }
    table = np.array([parents, range(joints)], dtype=np.uint32)
    return {name: x.double().numpy() for name, x in arrays.items()} | {
        "kintree_table": table,
        "f": np.array([[0, 1, 2]], np.uint32),
    }


def from_arrays(arrays, **options):
    given = {name: arrays[name] for name in ("v_template", "shapedirs", "posedirs", "J_regressor", "weights")}
    return BodyModel(**given | {"parents": arrays["kintree_table"][0]} | options)


def by_the_paper(arrays, betas, pose=None, translation=None, *, rotations=None, offsets=0):
    """The vertices and joints of one body, in float64."""
    a = {name: torch.tensor(x) for name, x in arrays.items() if x.dtype == np.float64}
    shaped = a["v_template"] + a["shapedirs"][..., : len(betas)] @ betas
    joints = a["J_regressor"] @ shaped
    if rotations is None:
        rotations = torch.linalg.matrix_exp(skew(pose.view(-1, 3)))
    shaped = shaped + a["posedirs"] @ (rotations[1:] - torch.eye(3)).flatten() + offsets
    world = []
    for joint, parent in enumerate(arrays["kintree_table"][0].tolist()):
        turn, place = (
            world[parent] if joint else (torch.eye(3).double(), 0 if translation is None else translation)
        )
        bone = joints[joint] - (joints[parent] if joint else 0)
        world.append((turn @ rotations[joint], place + turn @ bone if joint else place + bone))
    moved = [(shaped - rest) @ turn.T + place for rest, (turn, place) in zip(joints, world, strict=True)]
    return (a["weights"].unsqueeze(-1) * torch.stack(moved, 1)).sum(1), torch.stack(
        [place for _, place in world]
    )
