import torch

import geomops
from benchmarks.case import BOTH, FORWARD, Problem, case, compiled, plain, traffic

from .soft_argmax import MAPS, pixels

BATCH, RADIUS = [(64, 17, 64, 48)], 3


@case("heatmap_confidence", **MAPS, sizes=BATCH, gpu=[*BATCH, (2048, 17, 64, 48)], passes=(FORWARD, BOTH))
def confidence(setting, *shape):
    x, (height, width) = 3 * torch.randn(shape), shape[-2:]
    # Every dtype holds quarters of a pixel exactly, so that no rounding decides which pixels are inside.
    positions = setting.put(
        (4 * torch.rand(*shape[:2], 2) * torch.tensor([width - 1, height - 1])).round() / 4
    )
    lines, columns = (setting.put(torch.arange(n).float()) for n in (height, width))
    box = pixels(setting, 2 * RADIUS + 1, 2 * RADIUS + 1) - RADIUS

    def by_mask(x):
        down, across = (lines - positions[..., 1:]).square(), (columns - positions[..., :1]).square()
        inside = down[..., None] + across[..., None, :] <= RADIUS**2
        return (x.flatten(-2).softmax(-1) * inside.flatten(-2)).sum(-1)

    def by_gather(x):
        near = positions.round()[..., None, :] + box
        column, line = near.long().unbind(-1)
        inside = (near - positions[..., None, :]).square().sum(-1) <= RADIUS**2
        inside &= (column >= 0) & (column < width) & (line >= 0) & (line < height)
        return (x.flatten(-2).softmax(-1).gather(-1, (line * width + column) * inside) * inside).sum(-1)

    def ours(x):
        return geomops.heatmap_confidence(x, positions, RADIUS, coords="pixel")

    peers = plain(by_mask) | {"gather": by_gather, "gather, compiled": compiled(by_gather)}
    return Problem([x], ours, peers, floor=traffic([x]))
