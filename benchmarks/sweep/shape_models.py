import torch
from torch.nn import functional

import geomops

from .pair import Pair, row


def rig(scale):
    """Vertices, parents, and weights on four joints each."""
    count, joints = scale.pick((12, 5), (2345, 55), (68_900, 24))
    chosen = (torch.arange(count)[:, None] * joints // count + torch.arange(4)) % joints
    weights = torch.zeros(count, joints).scatter(1, chosen, torch.rand(count, 4).softmax(1))
    return torch.randn(count, 3), (torch.arange(joints) - 1) * 2 // 3, weights


def rodrigues(vectors):
    angle = vectors.norm(dim=-1, keepdim=True)
    x, y, z = (vectors / angle).unbind(-1)
    zero, angle = torch.zeros_like(x), angle.unsqueeze(-1)
    skew = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
    return torch.eye(3, dtype=vectors.dtype) + angle.sin() * skew + (1 - angle.cos()) * (skew @ skew)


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


def posed(scale):
    vertices, parents, weights = rig(scale)
    batch = scale.pick(1, 7, 32)
    rotations = rodrigues(0.3 * torch.randn(batch, len(parents), 3))
    transforms = geomops.kinematic_chain(rotations, torch.randn(len(parents), 3), parents)[1]
    return vertices + 0.1 * torch.randn(batch, *vertices.shape), transforms, weights


@row("skin, sparse weights")
def _(scale):
    *inputs, weights = posed(scale)
    rows, weights = geomops.SparseMatrix(weights), weights.to(scale.dtype)
    return Pair(lambda v, t: geomops.skin(v, t, rows), lambda v, t: blend(v, t, weights), inputs)


@row("skin, learned dense weights")
def _(scale):
    *inputs, weights = posed(scale)
    return Pair(geomops.skin, blend, [*inputs, (weights + 0.01 * torch.rand(weights.shape))])


@row("skin, dual quaternions")
def _(scale):
    *inputs, weights = posed(scale)
    weights = weights.to(scale.dtype)
    ours, plain = (
        lambda v, t, api=api: api.skin(v, t, weights, method="dual_quaternion")
        for api in (geomops, geomops.reference)
    )
    return Pair(ours, plain, inputs)


@row("axis_angle_to_matrix")
def _(scale):
    return Pair(geomops.axis_angle_to_matrix, rodrigues, [torch.randn(scale.pick(1, 37, 2560), 24, 3)])


@row("kinematic_chain")
def _(scale):
    parents, batch = rig(scale)[1], scale.pick(1, 37, 2560)
    skeleton, above = geomops.Skeleton(parents), parents.tolist()
    return Pair(
        lambda r, j: geomops.kinematic_chain(r, j, skeleton)[1][..., :3, :],
        lambda r, j: chain(r, j, above),
        [rodrigues(torch.randn(batch, len(parents), 3)), torch.randn(batch, len(parents), 3)],
    )


@row("BodyModel")
def _(scale):
    template, parents, weights = rig(scale)
    count, joints, above, batch = len(template), len(parents), parents.tolist(), scale.pick(1, 7, 32)
    shapes, poses = 0.01 * torch.randn(count, 3, 10), 0.003 * torch.randn(count, 3, 9 * joints - 9)
    arrays = template, shapes, poses, weights.T / weights.sum(0)[:, None]
    wide = torch.promote_types(scale.dtype, torch.float32)
    model = geomops.nn.BodyModel(*(x.to(wide) for x in arrays), parents, weights)
    template, shapes, poses, regressor, weights = (x.to(scale.dtype) for x in (*arrays, weights))

    def plain(betas, pose):
        shaped = template + functional.linear(betas, shapes.flatten(0, 1)).view(batch, -1, 3)
        rotations = rodrigues(pose.unflatten(1, (-1, 3)))
        features = (rotations[:, 1:] - torch.eye(3, dtype=pose.dtype)).flatten(1)
        corrected = shaped + functional.linear(features, poses.flatten(0, 1)).view(batch, -1, 3)
        return blend(corrected, chain(rotations, regressor @ shaped, above), weights)

    inputs = [torch.randn(batch, 10), 0.4 * torch.randn(batch, 3 * joints)]
    return Pair(lambda betas, pose: model(betas, pose).vertices, plain, inputs)


def samples_of(count, size):
    """Component i has a standard deviation of 1/i."""
    rank = min(count, 300)
    return (torch.randn(count, rank) / torch.arange(1, rank + 1)) @ torch.randn(rank, size)


@row("PCA.fit")
def _(scale):
    count, size, wanted = scale.pick((9, 36, 3), (333, 7035, 17), (20_000, 15_069, 64))
    samples = samples_of(count, size)

    def plain(x):
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        return torch.pca_lowrank(x, min(wanted + 10, count), niter=4)[2].T[:wanted]

    def error(theirs, ours):
        """The difference in the captured variance."""
        captured = [(samples @ basis.float().T).var(0).sum() for basis in (theirs, ours)]
        return float((captured[1] / captured[0] - 1).abs())

    def ours(x):
        return geomops.PCA.fit(x, wanted).components

    return Pair(ours, plain, [samples], peer="pca_lowrank", differentiable=False, compiles=False, error=error)


def shape_model(scale):
    count, wanted = scale.pick((12, 3), (2345, 17), (68_900, 64))
    model = geomops.PCA.fit(samples_of(2 * wanted, 3 * count).view(-1, count, 3), wanted)
    model.to(torch.promote_types(scale.dtype, torch.float32))
    return model, model.mean.flatten().to(scale.dtype), model.components.flatten(1).to(scale.dtype)


@row("PCA.encode")
def _(scale):
    model, mean, basis = shape_model(scale)
    samples = torch.randn(scale.pick(1, 37, 256), *model.mean.shape)
    return Pair(model.encode, lambda x: (x.flatten(1) - mean) @ basis.T, [samples])


@row("PCA.decode")
def _(scale):
    model, mean, basis = shape_model(scale)
    codes = torch.randn(scale.pick(1, 37, 256), len(basis))
    return Pair(model.decode, lambda z: torch.addmm(mean, z, basis).view(len(z), -1, 3), [codes])


@row("BilinearModel")
def _(scale):
    shapes, mean, basis = shape_model(scale)
    frames = scale.pick(4, 31, 64)
    times = geomops.dct_basis(frames, scale.pick(2, 7, 16), dtype=scale.dtype)

    def plain(x):
        coefficients = times.T @ ((x.flatten(2) - mean) @ basis.T)
        return (times @ coefficients @ basis + mean).view(x.shape)

    x = torch.randn(scale.pick(1, 3, 4), frames, *shapes.mean.shape)
    return Pair(
        geomops.BilinearModel(geomops.dct_basis(*times.shape, dtype=shapes.mean.dtype), shapes), plain, [x]
    )


@row("trajectory_basis")
def _(scale):
    length, size, frames = scale.pick((9, 6, 4), (333, 51, 31), (3000, 510, 64))

    def plain(clip):
        windows = clip.to(torch.promote_types(clip.dtype, torch.float32)).unfold(0, frames, 1).flatten(0, 1)
        windows = windows - windows.mean(1, keepdim=True)
        return torch.linalg.eigh(windows.T @ windows)[1][:, -2:].flip(1)

    return Pair(
        lambda clip: geomops.trajectory_basis([clip], frames, 3)[:, 1:],
        plain,
        [torch.randn(length, size).cumsum(0)],
        differentiable=False,
        compiles=False,
        error=lambda theirs, ours: float((1 - (theirs * ours).sum(0).abs()).max()),
    )
