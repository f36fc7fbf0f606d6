import functools

import torch

import geomops

from ..work import BOTH, FORWARD, OURS, Problem, Work, compiled, nbytes

PARENTS = torch.tensor([-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19, 20, 21])


def rig(setting):
    """A mesh of 6,890 vertices, with joints at 24 of them, and weights on the nearest four."""
    vertices = setting.mesh_of(6890).vertices
    vertices = (vertices - vertices.mean(0)) / vertices.std() / 3
    distances = torch.cdist(vertices, vertices[torch.randperm(len(vertices))[:24]])
    nearest = distances.topk(4, largest=False)
    weights = torch.zeros_like(distances).scatter(1, nearest.indices, (-10 * nearest.values).softmax(1))
    return [x.to(setting.device) for x in (vertices, weights, (-30 * distances.T).softmax(1))]


def body(setting, batch):
    template, weights, regressor = rig(setting)
    shapes, poses = 0.01 * setting.normal(len(template), 3, 10), 0.003 * setting.normal(len(template), 3, 207)
    model = geomops.nn.BodyModel(template, shapes, poses, regressor, PARENTS, weights)

    def smplx():
        from smplx.lbs import lbs

        pose_rows = poses.flatten(0, 1).T.contiguous()
        return lambda betas, pose: lbs(betas, pose, template, shapes, pose_rows, regressor, PARENTS, weights)[
            0
        ]

    inputs = [setting.normal(batch, 10), 0.4 * setting.normal(batch, 72)]
    floor = nbytes(poses, shapes) + batch * nbytes(template), 2 * batch * (poses.numel() + shapes.numel())
    return Problem(
        inputs, {OURS: lambda: lambda *x: model(*x).vertices, "smplx": smplx}, (floor, floor), tolerance=1e-5
    )


def skinning(setting, method):
    template, weights, regressor = rig(setting)
    batch, rows = setting.size(32, 2), geomops.SparseMatrix(weights)
    rotations = geomops.axis_angle_to_matrix(0.4 * setting.normal(batch, 24, 3))
    transforms = geomops.kinematic_chain(rotations, regressor @ template, PARENTS)[1]
    vertices = template + 0.01 * setting.normal(batch, *template.shape)

    def plain(v, t):
        return geomops.reference.skin(v, t, weights, method=method)

    prepare = {
        OURS: lambda: lambda v, t: geomops.skin(v, t, rows, method=method),
        "eager": lambda: plain,
        "compiled": lambda: compiled(plain),
    }
    return Problem([vertices, transforms], prepare, ((2 * nbytes(vertices), 0), (3 * nbytes(vertices), 0)))


def components(setting):
    """Component i has a standard deviation of 1/i, which decays more slowly than real shapes do."""
    count, size, wanted = setting.size((2000, 15069, 64), (40, 30, 4))
    samples = (
        setting.normal(count, count) / torch.arange(1, count + 1, device=setting.device)
    ) @ setting.normal(count, size)

    def scikit_learn():
        from sklearn.decomposition import PCA

        return lambda x: PCA(wanted).fit(x.numpy()).components_

    def shortfall(theirs, ours):
        """The share of the peer's captured variance that ours misses."""
        captured = [
            (samples.double() @ torch.as_tensor(basis).double().T).var(0).sum() for basis in (theirs, ours)
        ]
        return max(float(1 - captured[1] / captured[0]), 0)

    prepare = {OURS: lambda: lambda x: geomops.PCA.fit(x, wanted).components, "scikit-learn": scikit_learn}
    return Problem([samples], prepare, error=shortfall, tolerance=1e-5)


def works(setting):
    name = setting.mesh_near(6890).name
    for method in "linear", "dual_quaternion":
        yield Work(
            "skin",
            f"{method}, 32 × 6,890",
            ("eager", "compiled"),
            {BOTH: 5},
            functools.partial(skinning, setting, method),
            name,
            small=True,
        )
    for batch, target in ((1, 2), (32, 2.5), (256, 4))[: setting.size(None, 2)]:
        yield Work(
            "BodyModel",
            f"batch {batch}",
            ("smplx",),
            {BOTH: target},
            functools.partial(body, setting, batch),
            name,
        )
    yield Work(
        "PCA.fit",
        "2,000 × 15,069, 64 components",
        ("scikit-learn",),
        {FORWARD: 2},
        lambda: components(setting),
        cpu_only=("scikit-learn",),
    )
