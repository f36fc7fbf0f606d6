import torch

import geomops
from geomops.ops.skinning.basis_product import combine, project
from geomops.ops.skinning.body_skeleton import body_skeleton
from geomops.reference.skinning.basis_product import basis_product
from geomops.reference.skinning.body_skeleton import body_skeleton as reference_skeleton
from tests.case import Case, normal, uniform

VERTICES, JOINTS = 19, 5


def rigid(*batch):
    motion = torch.cat(
        [geomops.reference.axis_angle_to_matrix(1.5 * normal(*batch, 3)), normal(*batch, 3, 1)], dim=-1
    )
    return torch.cat([motion, torch.eye(4)[3:].expand(*batch, 1, 4)], dim=-2)


def sparse_weights():
    return geomops.SparseMatrix(
        (normal(VERTICES, JOINTS).relu() + torch.eye(JOINTS)[torch.arange(VERTICES) % JOINTS]).bfloat16()
    )


def skinning(method, sparse, main=False):
    def inputs(batch):
        return [
            normal(*batch, VERTICES, 3),
            rigid(*batch, JOINTS),
            *([] if sparse else [uniform(0, 0.4, VERTICES, JOINTS)]),
        ]

    return Case(
        "skin",
        f"{method}-{'sparse' if sparse else 'dense'}",
        inputs,
        lambda api, rows, vertices, transforms, dense=None: api.skin(
            vertices, transforms, rows if sparse else dense, method=method
        ),
        sparse_weights if sparse else lambda: None,
        batched=None if sparse else 2,
        cuda_module=True,
        main=main,
    )


def in_basis(projects, shape, count, main=False):
    def call(api, rows, x):
        rows = rows.to(torch.promote_types(x.dtype, rows.dtype), copy=True)
        x, arrays = x if projects else x.to(rows.dtype), (rows[2:], rows[0], rows[1].abs() + 0.5)
        if api is geomops:
            return (project if projects else combine)(x, *arrays)
        return basis_product(x, *arrays, projects=projects, divide=not projects)

    return Case(
        "basis_product",
        "project" if projects else "combine",
        lambda batch: [normal(*batch, *(shape if projects else [count]))],
        call,
        lambda: torch.randn(2 + count, *shape),
        kernels=("basis_product",),
        main=main,
    )


def body_arrays():
    weights = normal(VERTICES, JOINTS).softmax(1)
    arrays = normal(VERTICES, 3), normal(VERTICES, 3, 4), 0.1 * normal(VERTICES, 3, 9 * JOINTS - 9), weights.T
    return geomops.nn.BodyModel(*arrays, [-1, 3, 0, 0, 3], weights, pose_mean=normal(3 * JOINTS)).arrays


def posed_skeleton(api, arrays, turns, betas, translation, expression=None):
    """With an expression, `turns` are matrices, and else an axis-angle pose."""

    def wide(x):
        return None if x is None else x.to(torch.promote_types(turns.dtype, torch.float32))

    pose, rotations = (turns, None) if expression is None else (None, turns)
    given = [wide(x) for x in (betas, expression, pose, rotations, translation)]
    given += [
        wide(arrays.pose_mean),
        wide(arrays.joint_template),
        wide(arrays.joint_basis),
        arrays.skeleton.links,
    ]
    if api is geomops:
        features, posed, transforms = body_skeleton(*given, arrays.skeleton.levels, 2, True)
    else:
        features, posed, transforms = reference_skeleton(*given, 2, True)
    # The suite expects each result to depend on every input, and the first one on the root.
    return transforms, posed, features + wide(translation)[..., :1]


CASES = [
    Case(
        "body_skeleton",
        "axis-angle",
        lambda batch: [normal(*batch, 3 * JOINTS), normal(*batch, 3), normal(*batch, 3)],
        posed_skeleton,
        body_arrays,
        cuda_module=True,
    ),
    Case(
        "body_skeleton",
        "matrices",
        lambda batch: [normal(*batch, JOINTS, 3, 3), normal(*batch, 1), normal(*batch, 3), normal(*batch, 2)],
        posed_skeleton,
        body_arrays,
        cuda_module=True,
        main=True,
    ),
    in_basis(True, (29, 3), 7, main=True),
    in_basis(False, (71,), 5),
    skinning("linear", sparse=True),
    skinning("linear", sparse=False, main=True),
    skinning("dual_quaternion", sparse=True),
    skinning("dual_quaternion", sparse=False),
    Case(
        "convert_joints",
        "axis-angle",
        lambda batch: [normal(*batch, 6, 3) * torch.logspace(-3, 0.5, 6).unsqueeze(1)],
        lambda api, _, vectors: api.axis_angle_to_matrix(vectors),
        kernels=("convert_joints",),
        cuda_module=True,
        main=True,
    ),
    Case(
        "kinematic_chain",
        "unordered",
        lambda batch: [rigid(*batch, 7)[..., :3, :3].contiguous(), normal(*batch, 7, 3)],
        lambda api, skeleton, rotations, joints: api.kinematic_chain(rotations, joints, skeleton),
        lambda: geomops.Skeleton([99, 4, 0, -1, 2, 1, 2]),
        cuda_module=True,
        main=True,
    ),
]
