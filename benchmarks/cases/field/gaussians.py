import torch

import geomops
from benchmarks.case import BOTH, FORWARD, Problem, case, compiled, nbytes, plain

LABEL = "{} points × {}"
SIZES = {"tiny": (5, 2), "odd": (3001, 77), "more": [(100_000, 256), (1, 20_000)]}


def plain_gaussians(points, means, scales, rotations, weights):
    """One (points, Gaussians) expression per coordinate, which Inductor vectorises best."""
    w, x, y, z = (rotations / rotations.norm(dim=-1, keepdim=True)).unbind(-1)
    axes = [
        (1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)),
        (2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)),
        (2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)),
    ]
    factors = torch.stack([entry / scales[:, i] for i, axis in enumerate(axes) for entry in axis])
    offsets = [points[:, j, None] - means[:, j] for j in range(3)]
    square = sum(sum(factors[3 * i + j] * offsets[j] for j in range(3)).square() for i in range(3))
    return (weights * torch.exp(-square / 2)).sum(1)


def fused_gaussians(points, means, scales, rotations, weights):
    return geomops.gaussian_field(points, means, scales=scales, rotations=rotations, weights=weights)


def floor_of(inputs, pairs, passes=(1, 2)):
    """A pair takes at least the 15 multiply-adds of its offset, its factor, its square and its weight."""
    return tuple((n * nbytes(*inputs), n * 30 * pairs) for n in passes)


def wide_inputs(point_count, count):
    gaussians = [torch.randn(count, 3), 1 + torch.randn(count, 3).abs(), torch.randn(count, 4)]
    return [torch.randn(point_count, 3), *gaussians, torch.randn(count)]


WIDE = [(65_536, 256)]


@case("gaussian_field, wide", LABEL, **SIZES, sizes=WIDE, gpu=WIDE, passes=(FORWARD, BOTH))
def wide(setting, point_count, count):
    inputs = wide_inputs(point_count, count)
    floor = floor_of(inputs, point_count * count)
    return Problem(inputs, fused_gaussians, plain(plain_gaussians), floor=floor, graph=True)


@case("gaussian_field, scales only", LABEL, **SIZES)
def unrotated(setting, point_count, count):
    def formula(points, means, scales):
        square = sum(((points[:, j, None] - means[:, j]) / scales[:, j]).square() for j in range(3))
        return (square / -2).exp().sum(1)

    inputs = [torch.randn(point_count, 3), torch.randn(count, 3), 0.2 + torch.rand(count, 3)]
    return Problem(inputs, lambda p, m, s: geomops.gaussian_field(p, m, scales=s), plain(formula))


@case("gaussian_field, eikonal step", LABEL, tiny=(5, 2), sizes=[(10_000, 256)], gpu=[(10_000, 256)])
def eikonal_step(setting, point_count, count):
    """torch.compile has no second backward, so its peer differentiates by torch.func inside the graph."""
    points, *gaussians = wide_inputs(point_count, count)
    floor, points = floor_of([points, *gaussians], point_count * count, (2, 3)), setting.put(points)

    def loss_of(slopes):
        return (slopes.norm(dim=-1) - 1).square().mean()

    def by_autograd(field):
        def loss(*inputs):
            at = points.detach().requires_grad_()
            return loss_of(torch.autograd.grad(field(at, *inputs).sum(), at, create_graph=True)[0])

        return loss

    def by_func(*inputs):
        return loss_of(torch.func.grad(lambda at: plain_gaussians(at, *inputs).sum())(points))

    peers = {"eager": by_autograd(plain_gaussians), "compiled": compiled(by_func)}
    return Problem(gaussians, by_autograd(fused_gaussians), peers, floor=floor, graph=True)


SMALL = [(64, 12_500)]


@case("gaussian_field, small", "{}³ points × {}", tiny=(6, 50), sizes=SMALL, gpu=SMALL, passes=(FORWARD,))
def small(setting, side, count):
    points = geomops.Grid(-1, 1, (side,) * 3).points().view(-1, 3)
    means, scales = 2 * torch.rand(count, 3) - 1, (0.3 + 0.7 * torch.rand(count, 3)) * 2 / side
    inputs = [points, means, scales, torch.randn(count, 4), torch.rand(count)]

    def verify(ours):
        places = torch.randint(len(points), (256,))
        torch.testing.assert_close(
            ours.cpu()[places], plain_gaussians(points[places], *inputs[1:]), rtol=1e-3, atol=1e-5
        )

    # Eager PyTorch, or any backward of the plain formula, would hold several tensors of 13 GB.
    peers = plain(plain_gaussians) if side < 16 else {"compiled": compiled(plain_gaussians)}
    return Problem(inputs, fused_gaussians, peers, verify=verify, floor=floor_of(inputs, 0))
