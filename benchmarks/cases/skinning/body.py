import torch
from torch.nn import functional

import geomops
from benchmarks.case import Peer, Problem, case, compiled, nbytes

from .skin import SMPL, blend, chain, parents_of, rig, rodrigues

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


class Parents:
    """Lets smplx read single parents on the host, so that it compiles as one graph and never synchronises."""

    def __init__(self, parents, device):
        self.parents, self.tensor = parents, torch.tensor(parents, device=device)
        self.shape = (len(parents),)

    def __getitem__(self, index):
        return self.tensor[index] if isinstance(index, slice) else self.parents[index]


@case(
    "BodyModel",
    "{} × {}",
    tiny=(1, "12 vertices"),
    sizes=BATCHES,
    odd=(7, "2,345 vertices"),
    more=[(32, "68,900 vertices")],
    gpu=[*BATCHES, (32, "SMPL-X"), (32, "MANO")],
)
def body(setting, batch, name):
    count, parents, betas = MODELS[name]
    template, weights, regressor = rig(setting, count, len(parents))
    shapes = 0.01 * torch.randn(len(template), 3, betas).to(template)
    poses = 0.003 * torch.randn(len(template), 3, 9 * len(parents) - 9).to(template)
    floor = nbytes(poses, shapes) + batch * nbytes(template), 2 * batch * (poses.numel() + shapes.numel())
    arrays = template, shapes, poses, regressor
    model = geomops.nn.BodyModel(*(x.to(setting.wide) for x in arrays), parents, weights)
    template, shapes, poses, regressor, weights = map(setting.put, (*arrays, weights))

    def smplx():
        from smplx.lbs import lbs

        given = (
            template,
            shapes,
            poses.flatten(0, 1).T.contiguous(),
            regressor,
            Parents(parents, template.device),
        )
        return lambda betas, pose, shift: lbs(betas, pose, *given, weights)[0] + shift.unsqueeze(1)

    def formula(betas, pose, shift):
        shaped = template + functional.linear(betas, shapes.flatten(0, 1)).view(batch, -1, 3)
        rotations = rodrigues(pose.unflatten(1, (-1, 3)))
        features = (rotations[:, 1:] - torch.eye(3, dtype=pose.dtype, device=pose.device)).flatten(1)
        corrected = shaped + functional.linear(features, poses.flatten(0, 1)).view(batch, -1, 3)
        return blend(corrected, chain(rotations, regressor @ shaped, parents), weights) + shift.unsqueeze(1)

    peers = {"eager": formula}
    if setting.dtype == torch.float32:
        peers["smplx"] = Peer(smplx)
    if name == "SMPL":  # Compiling smplx takes most of a minute for each size.
        peers["smplx, compiled"] = Peer(lambda: compiled(smplx()).prepare(), compiled=True, costly=True)
    inputs = [torch.randn(batch, betas), 0.4 * torch.randn(batch, 3 * len(parents)), torch.randn(batch, 3)]
    return Problem(
        inputs, lambda *x: model(*x).vertices, peers, tolerance=1e-5, floor=(floor, floor), graph=True
    )
