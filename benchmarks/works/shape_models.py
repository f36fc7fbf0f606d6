import functools

import torch
from torch.nn import functional

import geomops
from benchmarks.work import BOTH, FORWARD, OURS, Problem, Work, compiled, nbytes

_SMPL = [-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19, 20, 21]


def fingers(wrist, first):
    return [wrist if joint % 3 == 0 else first + joint - 1 for joint in range(15)]


# The number of vertices, the parents, and the number of shape and expression coefficients.
MODELS = {
    "SMPL": (6890, _SMPL, 10),
    "SMPL-X": (10475, [*_SMPL[:22], 15, 15, 15, *fingers(20, 25), *fingers(21, 40)], 20),
    "MANO": (778, [-1, *fingers(0, 1)], 10),
}


class Parents:
    """Lets smplx read single parents on the host, so that it compiles as one graph and never synchronises."""

    def __init__(self, parents, device):
        self.parents, self.tensor = parents, torch.tensor(parents, device=device)
        self.shape = (len(parents),)

    def __getitem__(self, index):
        return self.tensor[index] if isinstance(index, slice) else self.parents[index]


def rig(setting, count, joints):
    """A mesh with joints at some of its vertices, and weights on the nearest four."""
    vertices = setting.mesh_of(count).vertices
    vertices = (vertices - vertices.mean(0)) / vertices.std() / 3
    distances = torch.cdist(vertices, vertices[torch.randint(len(vertices), (joints,))])
    nearest = distances.topk(4, largest=False)
    weights = torch.zeros_like(distances).scatter(1, nearest.indices, (-10 * nearest.values).softmax(1))
    return [x.to(setting.device) for x in (vertices, weights, (-30 * distances.T).softmax(1))]


def body(setting, name, batch):
    count, parents, betas = MODELS[name]
    template, weights, regressor = rig(setting, count, len(parents))
    shapes = 0.01 * setting.normal(len(template), 3, betas)
    poses = 0.003 * setting.normal(len(template), 3, 9 * len(parents) - 9)
    model = geomops.nn.BodyModel(template, shapes, poses, regressor, parents, weights)

    def smplx():
        from smplx.lbs import lbs

        arrays = (
            template,
            shapes,
            poses.flatten(0, 1).T.contiguous(),
            regressor,
            Parents(parents, template.device),
        )
        return lambda betas, pose, shift: lbs(betas, pose, *arrays, weights)[0] + shift.unsqueeze(1)

    prepare = {
        OURS: lambda: lambda *x: model(*x).vertices,
        "smplx": smplx,
        "smplx, compiled": lambda: compiled(smplx()),
    }
    inputs = [
        setting.normal(batch, betas),
        0.4 * setting.normal(batch, 3 * len(parents)),
        setting.normal(batch, 3),
    ]
    floor = nbytes(poses, shapes) + batch * nbytes(template), 2 * batch * (poses.numel() + shapes.numel())
    return Problem(inputs, prepare, (floor, floor), tolerance=1e-5)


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
    symmetric = turn + turn.mT + (1 - trace).unsqueeze(-1) * torch.eye(3, device=turn.device)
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


def skinning(setting, method, batch, learned):
    """Learned weights are dense, have no zeros, and get a gradient."""
    count, parents, _ = MODELS["SMPL"]
    template, weights, regressor = rig(setting, count, len(parents))
    rotations = geomops.axis_angle_to_matrix(0.4 * setting.normal(batch, len(parents), 3))
    transforms = geomops.kinematic_chain(rotations, regressor @ template, parents)[1]
    vertices = template + 0.01 * setting.normal(batch, *template.shape)
    rows, blend = geomops.SparseMatrix(weights), matmul_blend if method == "linear" else quaternion_blend

    def plain(v, t, w=weights):
        return blend(v, t, w)

    prepare = {
        OURS: lambda: lambda v, t, w=rows: geomops.skin(v, t, w, method=method),
        "eager": lambda: plain,
        "compiled": lambda: compiled(plain),
    }
    inputs = [vertices, transforms, *([0.76 * weights + 0.01] if learned else [])]
    return Problem(inputs, prepare, ((2 * nbytes(vertices), 0), (3 * nbytes(vertices), 0)))


def components(setting, sizes, shift):
    """Component i has a standard deviation of 1/i, which decays more slowly than real shapes do.

    Each sample is also moved by a random translation that is `shift` times the size of the first component.
    """
    count, size, wanted = setting.size(sizes, (40, 30, 4))
    modes = setting.normal(count, count) / torch.arange(1, count + 1, device=setting.device)
    samples = modes @ setting.normal(count, size) + shift * setting.normal(count, 3).repeat(1, size // 3)

    def scikit_learn():
        from sklearn.decomposition import PCA

        return lambda x: PCA(wanted).fit(x.numpy()).components_

    def shortfall(theirs, ours):
        """The largest share of a component's variance that the peer captures and ours misses."""
        captured = [(samples.double() @ torch.as_tensor(basis).double().T).var(0) for basis in (theirs, ours)]
        return max(float((1 - captured[1] / captured[0]).max()), 0)

    prepare = {OURS: lambda: lambda x: geomops.PCA.fit(x, wanted).components, "scikit-learn": scikit_learn}
    return Problem([samples], prepare, error=shortfall, tolerance=1e-3)


def works(setting):
    # The method, the batch, whether the weights are learned, and the target on CPU.
    skins = [("linear", 32, False, 5), ("dual_quaternion", 32, False, 5)]
    bodies = [("SMPL", 1, 2), ("SMPL", 32, 2.5), ("SMPL", 256, 4)]
    on_gpu = torch.device(setting.device).type == "cuda"
    if on_gpu:
        skins += [("linear", 1, False, 2), ("linear", 256, False, 2), ("linear", 256, True, 2)]
        bodies += [("SMPL-X", 32, 2), ("MANO", 32, 2)]
    for method, batch, learned, target in skins:
        yield Work(
            "skin",
            f"{method}, {batch} × 6,890{', learned weights' if learned else ''}",
            ("eager", "compiled"),
            {BOTH: target},
            functools.partial(skinning, setting, method, setting.size(batch, 2), learned),
            setting.mesh_near(6890).name,
            small=True,
        )
    for name, batch, target in bodies[: setting.size(None, 2)]:
        # Compiling smplx takes most of a minute, so that peer runs at SMPL's sizes only.
        compiles = on_gpu and name == "SMPL"
        yield Work(
            "BodyModel",
            f"batch {batch}" if name == "SMPL" else f"{name}'s sizes, batch {batch}",
            ("smplx", "smplx, compiled") if compiles else ("smplx",),
            {BOTH: target},
            functools.partial(body, setting, name, batch),
            setting.mesh_near(MODELS[name][0]).name,
            small=True,
        )
    for name, sizes, shift in (
        ("2,000 × 15,069, 64 components", (2000, 15069, 64), 0),
        ("600 × 1,404, moved far, 30 components", (600, 1404, 30), 100),
    ):
        yield Work(
            "PCA.fit",
            name,
            ("scikit-learn",),
            {FORWARD: 2},
            functools.partial(components, setting, sizes, shift),
            cpu_only=("scikit-learn",),
        )
