import functools

import torch
from torch.nn import functional

import geomops
from benchmarks.case import Peer, Problem, case, compiled, nbytes

from .skin import SMPL, chain, matmul_blend, parents_of, rig, rodrigues

LEFT_OUT = {"only a container": "Body"}


def fingers(wrist, first):
    return [wrist if joint % 3 == 0 else first + joint - 1 for joint in range(15)]


# The number of vertices, the parents, and the number of shape and expression coefficients.
MODELS = {
    "SMPL": (6890, SMPL, 10),
    "SMPL-X": (10475, [*SMPL[:22], 15, 15, 15, *fingers(20, 25), *fingers(21, 40)], 20),
    "MANO": (778, [-1, *fingers(0, 1)], 10),
    "12 vertices": (12, parents_of(5), 10),
    "2,345 vertices": (2345, parents_of(55), 10),
    "68,900 vertices": (68_900, SMPL, 10),
}
BATCHES = [(32, "SMPL"), (1, "SMPL"), (256, "SMPL")]
PUBLISHED = [*BATCHES, (32, "SMPL-X"), (32, "MANO")]
OTHER_BATCHES = [(batch, name) for name in ("SMPL-X", "MANO") for batch in (1, 256)]
SMALL = {"tiny": (1, "12 vertices"), "odd": (7, "2,345 vertices")}


class Parents:
    """Lets smplx read single parents on the host, so that it compiles as one graph and never synchronises."""

    def __init__(self, parents, device):
        self.parents, self.tensor = parents, torch.tensor(parents, device=device)
        self.shape = (len(parents),)

    def __getitem__(self, index):
        return self.tensor[index] if isinstance(index, slice) else self.parents[index]


def smooth_directions(template, count):
    """(V, 3, count) waves, so that a posed mesh is still a surface."""
    waves = 4 * template @ torch.randn(3, 3 * count).to(template) + 7 * torch.rand(3 * count).to(template)
    return waves.sin().unflatten(1, (3, count))


class Body:
    """One model's arrays as a BodyModel, as smplx takes them, and for a formula in plain PyTorch."""

    def __init__(self, setting, template, weights, regressor, parents, betas):
        shapes = 0.01 * smooth_directions(template, betas)
        poses = 0.003 * smooth_directions(template, 9 * len(parents) - 9)
        arrays = template, shapes, poses, regressor
        self.model = geomops.nn.BodyModel(*(x.to(setting.wide) for x in arrays), parents, weights)
        self.template, self.shapes, self.poses, self.regressor = map(setting.put, arrays)
        self.weights, self.parents = setting.put(weights), parents
        self.joint_template = self.regressor @ self.template
        self.joint_dirs = torch.einsum("jv,vck->jck", self.regressor, self.shapes).flatten(0, 1)

    @classmethod
    def named(cls, setting, name):
        count, parents, betas = MODELS[name]
        return cls(setting, *rig(setting, count, len(parents)), parents, betas)

    def inputs(self, batch, matrices):
        pose = 0.4 * torch.randn(batch, len(self.parents), 3)
        turns = rodrigues(pose) if matrices else pose.flatten(1)
        return [torch.randn(batch, self.shapes.shape[-1]), turns, torch.randn(batch, 3)]

    def floor(self, batch):
        directions = self.poses, self.shapes
        one_pass = (
            nbytes(*directions) + batch * nbytes(self.template),
            2 * batch * sum(map(torch.numel, directions)),
        )
        return one_pass, one_pass

    def smplx_arrays(self):
        poses, parents = self.poses.flatten(0, 1).T.contiguous(), Parents(self.parents, self.template.device)
        return self.template, self.shapes, poses, self.regressor, parents, self.weights

    def smplx(self, pick, matrices):
        """`pick` takes what the case wants from smplx's vertices and joints."""
        from smplx.lbs import lbs

        arrays = self.smplx_arrays()
        return lambda betas, turns, shift: (
            pick(*lbs(betas, turns.contiguous(), *arrays, pose2rot=not matrices)) + shift[:, None]
        )

    def peers(self, formula, pick, matrices, compiles=False):
        peers, smplx = {"eager": formula}, functools.partial(self.smplx, pick, matrices)
        if self.template.dtype == torch.float32:
            peers["smplx"] = Peer(smplx)
        if compiles:  # Compiling smplx takes most of a minute for each size.
            peers["smplx, compiled"] = Peer(lambda: compiled(smplx()).prepare(), compiled=True, costly=True)
        return peers

    def skeleton(self, betas, rotations):
        rest = self.joint_template + functional.linear(betas, self.joint_dirs).unflatten(1, (-1, 3))
        return rest, chain(rotations, rest, self.parents)

    def joints(self, betas, rotations, shift):
        rest, transforms = self.skeleton(betas, rotations)
        return (transforms[..., :3] @ rest[..., None])[..., 0] + transforms[..., 3] + shift[:, None]

    def vertices(self, chosen=slice(None)):
        """A function that poses only the chosen vertices, with all blend shapes in one product."""
        template, weights = self.template[chosen].flatten(), self.weights[chosen]
        directions = torch.cat([self.shapes[chosen], self.poses[chosen]], -1).flatten(0, 1)
        identity = torch.eye(3).to(template)

        def posed(betas, rotations, shift):
            features = torch.cat([betas, (rotations[:, 1:] - identity).flatten(1)], 1)
            rest = functional.linear(features, directions, template).unflatten(1, (-1, 3))
            return matmul_blend(rest, self.skeleton(betas, rotations)[1], weights) + shift[:, None]

        return posed


@case("BodyModel", "{} × {}", **SMALL, sizes=BATCHES, more=[(32, "68,900 vertices")], gpu=PUBLISHED)
def from_axis_angles(setting, batch, name):
    body = Body.named(setting, name)
    posed = body.vertices()

    def formula(betas, pose, shift):
        return posed(betas, rodrigues(pose.unflatten(1, (-1, 3))), shift)

    return Problem(
        body.inputs(batch, matrices=False),
        lambda *x: body.model(*x).vertices,
        body.peers(formula, lambda vertices, _: vertices, matrices=False, compiles=name == "SMPL"),
        tolerance=1e-5,
        floor=body.floor(batch),
        graph=True,
    )


def from_matrices(name):
    return case(name, "{} × {}", **SMALL, sizes=PUBLISHED, more=OTHER_BATCHES, gpu=PUBLISHED[:1])


def problem_from_matrices(body, batch, ours, formula, pick, **options):
    return Problem(
        body.inputs(batch, matrices=True),
        lambda betas, rotations, shift: ours(betas, rotations=rotations, translation=shift),
        body.peers(formula, pick, matrices=True),
        tolerance=1e-5,
        graph=True,
        **options,
    )


@from_matrices("BodyModel, from matrices")
def all_vertices(setting, batch, name):
    body = Body.named(setting, name)

    def ours(*given, **named):
        return body.model(*given, **named).vertices

    return problem_from_matrices(body, batch, ours, body.vertices(), lambda v, _: v, floor=body.floor(batch))


@from_matrices("BodyModel.joints")
def joints_only(setting, batch, name):
    body = Body.named(setting, name)
    return problem_from_matrices(body, batch, body.model.joints, body.joints, lambda _, joints: joints)


@case("BodyKeypoints, a dense regressor", "{} × {}", **SMALL, more=PUBLISHED[:1])
def regressed_keypoints(setting, batch, name):
    body = Body.named(setting, name)
    regressor, posed = torch.randn(17, len(body.template)).softmax(1), body.vertices()
    ours, rows = body.model.keypoints(regressor), setting.put(regressor)
    return problem_from_matrices(body, batch, ours, lambda *x: rows @ posed(*x), lambda v, _: rows @ v)


@from_matrices("BodyKeypoints, 25 vertices")
def keypoints(setting, batch, name):
    body = Body.named(setting, name)
    chosen = torch.randint(len(body.template), (25,)).to(setting.device)
    ours = body.model.keypoints(chosen)
    return problem_from_matrices(body, batch, ours, body.vertices(chosen), lambda v, _: v[:, chosen])
