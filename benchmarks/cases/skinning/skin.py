import torch
from torch.nn import functional

import geomops
from benchmarks.case import Problem, case, nbytes, plain

LEFT_OUT = {"built once, with no counterpart in PyTorch": "Skeleton"}
SMPL = [-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19, 20, 21]


def parents_of(joints):
    return SMPL if joints == len(SMPL) else ((torch.arange(joints) - 1) * 2 // 3).tolist()


def rig(setting, count, joints):
    """A mesh with joints at some of its vertices, and weights on the nearest four."""
    vertices = setting.mesh_of(count).vertices
    vertices = (vertices - vertices.mean(0)) / vertices.std() / 3
    distances = torch.cdist(vertices, vertices[torch.randint(len(vertices), (joints,))])
    nearest = distances.topk(4, largest=False)
    weights = torch.zeros_like(distances).scatter(1, nearest.indices, (-10 * nearest.values).softmax(1))
    return [x.to(setting.device) for x in (vertices, weights, (-30 * distances.T).softmax(1))]


def rodrigues(vectors):
    angle = vectors.norm(dim=-1, keepdim=True)
    x, y, z = (vectors / angle).unbind(-1)
    zero, angle = torch.zeros_like(x), angle.unsqueeze(-1)
    skew = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
    return (
        torch.eye(3, dtype=vectors.dtype, device=vectors.device)
        + angle.sin() * skew
        + (1 - angle.cos()) * (skew @ skew)
    )


def chain(rotations, joints, parents):
    """The top three rows of each rest-to-posed transform."""
    turns, shifts = (
        list(rotations.unbind(1)),
        list((joints[..., None] - rotations @ joints[..., None]).unbind(1)),
    )
    for joint, parent in enumerate(parents[1:], 1):
        turns[joint], shifts[joint] = (
            turns[parent] @ turns[joint],
            turns[parent] @ shifts[joint] + shifts[parent],
        )
    return torch.cat([torch.stack(turns, 1), torch.stack(shifts, 1)], -1)


def blend(vertices, transforms, weights):
    mixed = (weights @ transforms[..., :3, :].flatten(-2)).unflatten(-1, (3, 4))
    return (mixed[..., :3] * vertices.unsqueeze(-2)).sum(-1) + mixed[..., 3]


def matmul_blend(vertices, transforms, weights):
    """One matrix product blends the poses of the whole batch, with the vertices along its rows."""
    rows = transforms[:, :, :3].permute(0, 2, 3, 1).flatten(0, 2)
    blend = (rows @ weights.T).view(len(vertices), 3, 4, -1)
    return ((blend[:, :, :3] * vertices.mT.unsqueeze(1)).sum(2) + blend[:, :, 3]).mT.contiguous()


def quaternion_blend(vertices, transforms, weights):
    """Kavan et al. (2007), with the signs aligned to each vertex's heaviest joint."""
    turn, half = transforms[..., :3, :3], transforms[..., :3, 3] / 2
    trace = turn.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True)
    skew = (turn - turn.mT).flatten(-2)
    axis = torch.stack([skew[..., 7], skew[..., 2], skew[..., 3]], -1)
    symmetric = (
        turn + turn.mT + (1 - trace).unsqueeze(-1) * torch.eye(3, dtype=turn.dtype, device=turn.device)
    )
    outer = torch.cat(
        [torch.cat([1 + trace, axis], -1).unsqueeze(-2), torch.cat([axis.unsqueeze(-1), symmetric], -1)], -2
    )
    largest = outer.diagonal(dim1=-2, dim2=-1).argmax(-1)
    real = functional.normalize(outer.take_along_dim(largest[..., None, None], -2).squeeze(-2), dim=-1)
    w, xyz = real.split([1, 3], -1)
    poses = torch.cat(
        [real, -(half * xyz).sum(-1, keepdim=True), half * w + torch.linalg.cross(half, xyz)], -1
    )
    opposite = (real.detach() @ real.detach().mT < 0)[:, weights.argmax(1)]
    blend = torch.where(opposite, -weights, weights) @ poses
    w, xyz, dual_w, dual = (blend / blend[..., :4].norm(dim=-1, keepdim=True)).split([1, 3, 1, 3], -1)
    inner = torch.linalg.cross(xyz, vertices) + w * vertices + dual
    return vertices + 2 * (torch.linalg.cross(xyz, inner) + w * dual - dual_w * xyz)


def skinning(setting, batch, count, joints, method, learned):
    """Learned weights are dense, have no zeros, and get a gradient."""
    template, weights, regressor = rig(setting, count, joints)
    rotations = geomops.axis_angle_to_matrix(0.4 * torch.randn(batch, joints, 3).to(template))
    transforms = geomops.kinematic_chain(rotations, regressor @ template, parents_of(joints))[1]
    vertices = template + 0.01 * torch.randn(batch, *template.shape).to(template)
    rows, dense = geomops.SparseMatrix(weights), setting.put(weights)
    formula = matmul_blend if method == "linear" else quaternion_blend
    peers = plain(lambda v, t, w=dense: formula(v, t, w))
    if method == "linear":
        peers["eager, by vertex"] = lambda v, t, w=dense: blend(v, t, w)
    return Problem(
        [vertices, transforms, *([0.76 * weights + 0.01] if learned else [])],
        lambda v, t, w=rows: geomops.skin(v, t, w, method=method),
        peers,
        floor=((2 * nbytes(vertices), 0), (3 * nbytes(vertices), 0)),
        graph=True,
    )


LABEL, BODIES = "{} × {}, {} joints", [(32, 6890, 24)]
RIGS = {"tiny": (1, 12, 5), "odd": (7, 2345, 55), "more": [(32, 68_900, 24)]}


@case("skin, linear", LABEL, **RIGS, sizes=BODIES, gpu=[*BODIES, (1, 6890, 24), (256, 6890, 24)])
def linear(setting, *size):
    return skinning(setting, *size, "linear", learned=False)


@case("skin, dual quaternions", LABEL, **RIGS, sizes=BODIES, gpu=BODIES)
def dual_quaternions(setting, *size):
    return skinning(setting, *size, "dual_quaternion", learned=False)


@case("skin, learned dense weights", LABEL, **RIGS, gpu=[(256, 6890, 24)])
def learned(setting, *size):
    return skinning(setting, *size, "linear", learned=True)


@case("axis_angle_to_matrix", tiny=(1, 24), odd=(37, 24), more=[(2560, 24)])
def rotations(setting, *shape):
    return Problem([torch.randn(*shape, 3)], geomops.axis_angle_to_matrix, plain(rodrigues))


@case("kinematic_chain", "{} × {} joints", tiny=(1, 5), odd=(37, 55), more=[(2560, 24)])
def kinematic_chain(setting, batch, joints):
    parents = parents_of(joints)
    skeleton = geomops.Skeleton(parents)
    return Problem(
        [rodrigues(torch.randn(batch, joints, 3)), torch.randn(batch, joints, 3)],
        lambda r, j: geomops.kinematic_chain(r, j, skeleton)[1][..., :3, :],
        plain(lambda r, j: chain(r, j, parents), costly=True),
    )
