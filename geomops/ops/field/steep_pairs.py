"""Tests a Lipschitz bound on every pair of a grid's sampled nodes."""

import torch
from torch import Tensor

from geomops._runtime.untraced import run_on_constants, to_kernel_device
from geomops.prepared.grid import Grid


def find_steep_pairs(
    nodes: Tensor, values: Tensor, grid: Grid, slope: float, tolerance: float, relative: float
) -> Tensor:
    """(N, 2) places in `nodes` of pairs (a, b) that break the bound. It is empty only if no pair does.

    A pair breaks it if |f(a) - f(b)| > slope · |a - b| + tolerance + relative · max(|f(a)|, |f(b)|).

    Args:
        nodes: distinct indices in the flattened grid.
        values: float32 or float64, one per node. A NaN breaks no bound.
    """
    device, nodes, values = nodes.device, to_kernel_device(nodes), to_kernel_device(values)
    # Lengths are counted in cells, which keeps their squares in range. A key has 20 bits per axis.
    unit = max(
        min(grid.spacing), *((b - a) / (2**20 - 1) for a, b in zip(grid.lower, grid.upper, strict=True))
    )
    steps, scale = [step / unit for step in grid.spacing], 1 / (slope * unit)
    keys, partners = torch.empty_like(nodes), torch.empty_like(nodes)
    run_on_constants("order_nodes", nodes, grid.shape, steps, keys)
    order = keys.argsort(stable=True)
    nodes, values = nodes.index_select(0, order), values.index_select(0, order)
    tree = values.new_empty(5 * len(nodes) + 4096)
    run_on_constants(
        "find_steep_pairs",
        values,
        nodes,
        grid.shape,
        steps,
        scale,
        tolerance * scale,
        relative,
        tree,
        partners,
    )
    found = (partners >= 0).nonzero()[:, 0]
    return order[torch.stack([found, partners[found]], dim=1)].to(device)
