import torch

import geomops
from benchmarks.work import BOTH, FORWARD, OURS, Problem, Work, compiled, nbytes
from geomops.common.gaussians import factors_of


def plain_gaussians(points, means, scales, rotations, weights):
    """One (points, Gaussians) expression per coordinate, which Inductor vectorises best."""
    factors = factors_of(3, None, scales, rotations)
    offsets = [points[:, j, None] - means[:, j] for j in range(3)]
    square = sum(sum(factors[:, i, j] * offsets[j] for j in range(3)).square() for i in range(3))
    return (weights * torch.exp(-square / 2)).sum(1)


def fused_gaussians(points, means, scales, rotations, weights):
    return geomops.gaussian_field(points, means, scales=scales, rotations=rotations, weights=weights)


def floor_of(inputs, pairs, passes=(1, 2)):
    """A pair takes at least the 15 multiply-adds of its offset, its factor, its square and its weight."""
    return tuple((n * nbytes(*inputs), n * 30 * pairs) for n in passes)


def wide_inputs(setting, point_count):
    point_count, count = setting.size((point_count, 256), (50, 5))
    gaussians = [setting.normal(count, 3), 1 + setting.normal(count, 3).abs(), setting.normal(count, 4)]
    return [setting.normal(point_count, 3), *gaussians, setting.normal(count)], point_count * count


def wide_gaussians(setting):
    inputs, pairs = wide_inputs(setting, 65536)
    prepare = {
        OURS: lambda: fused_gaussians,
        "eager": lambda: plain_gaussians,
        "compiled": lambda: compiled(plain_gaussians),
    }
    return Problem(inputs, prepare, floor_of(inputs, pairs))


def eikonal_step(setting):
    """torch.compile has no second backward, so its peer differentiates by torch.func inside the graph."""
    (points, *gaussians), pairs = wide_inputs(setting, 10_000)

    def loss_of(slopes):
        return (slopes.norm(dim=-1) - 1).square().mean()

    def by_autograd(field):
        def loss(*inputs):
            at = points.detach().requires_grad_()
            return loss_of(torch.autograd.grad(field(at, *inputs).sum(), at, create_graph=True)[0])

        return loss

    def by_func(*inputs):
        return loss_of(torch.func.grad(lambda at: plain_gaussians(at, *inputs).sum())(points))

    prepare = {
        OURS: lambda: by_autograd(fused_gaussians),
        "eager": lambda: by_autograd(plain_gaussians),
        "compiled": lambda: compiled(by_func),
    }
    return Problem(gaussians, prepare, floor_of([points, *gaussians], pairs, (2, 3)))


def small_gaussians(setting):
    side, count = setting.size((64, 12_500), (6, 50))
    points = geomops.Grid(-1, 1, (side,) * 3).points().view(-1, 3)
    means, scales = 2 * torch.rand(count, 3) - 1, (0.3 + 0.7 * torch.rand(count, 3)) * 2 / side
    inputs = [x.to(setting.device) for x in (points, means, scales, torch.randn(count, 4), torch.rand(count))]
    # Eager PyTorch, or any backward of the plain formula, would hold several tensors of 13 GB.
    prepare = {OURS: lambda: fused_gaussians, "compiled": lambda: compiled(plain_gaussians)}
    return Problem(inputs, prepare, floor_of(inputs, 0))


def works(setting):
    yield Work(
        "gaussian_field",
        "65,536 points × 256 wide",
        ("eager", "compiled"),
        {FORWARD: 2, BOTH: 15},
        lambda: wide_gaussians(setting),
        small=True,
    )
    yield Work(
        "gaussian_field",
        "eikonal step, 10,000 points × 256",
        ("eager", "compiled"),
        {BOTH: 10},
        lambda: eikonal_step(setting),
        small=True,
    )
    yield Work(
        "gaussian_field",
        "64³ points × 12,500 small",
        ("compiled",),
        {FORWARD: 20},
        lambda: small_gaussians(setting),
    )
