"""Finds a Lipschitz field's level set, without sampling the rest of the grid.

The cells of a coarse lattice are halved along one axis at a time. Each holds, per corner, a signed margin: the
value less the level where that was sampled, and otherwise a lower bound on its size that a neighbour's implies.

In the end the bound is tested on every pair of samples. If it holds there, no two samples imply different sides
for one node, so the mesh is whole: it is the dense mesh of a field that keeps the bound and has these samples.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomops.common.marching_cubes import Crossings, LevelSet, triangulate_cells
from geomops.ops.field.steep_pairs import find_steep_pairs
from geomops.prepared.grid import Grid

from .node_samples import NodeSamples, lattice_nodes

_ALWAYS_SAMPLED = 2048  # With so few cells, sampling is cheap and tests the bound.
_LATTICE_CELLS = 2**12, 2**15  # Within these limits, the lattice takes about every eighth node on each axis.
_NODES_PER_SCAN = 2**20
_LATTICE_NODES_PER_DIP, _LATTICE_NODES_PER_PAIR = 64, 16
_SCATTER = [1.2207440846057595**-power for power in (1, 2, 3)]  # Their multiples fill a cube evenly.


def _columns(x: Tensor, places: Tensor) -> Tensor:
    """x[:, places], which torch's indexing takes several times as long for."""
    return x.gather(1, places.expand(len(x), -1))


def _deepest_dips(axes: Sequence[Tensor], margins: Tensor, spacing: Sequence[float]) -> Tensor:
    """(N, 3) nodes of the lattice where the field bends most towards the level, as beside a small, steep part."""
    bends = torch.zeros_like(margins)
    for a, (nodes, step) in enumerate(zip(axes, spacing, strict=True)):
        slopes = margins.movedim(a, -1).diff() / (nodes.diff() * (step / max(spacing)))
        bends += pad(slopes.diff(), (1, 1)).movedim(-1, a)
    # A distance bends in inverse proportion to its size, so the product is about even where nothing is hidden.
    depths = (bends * (margins / margins.abs().nan_to_num(0, 0).max())).nan_to_num(0).flatten()
    deepest = depths.argsort(descending=True, stable=True)[: len(depths) // _LATTICE_NODES_PER_DIP]
    _, height, length = margins.shape
    places = deepest // (height * length), deepest // length % height, deepest % length
    return torch.stack([nodes[place] for nodes, place in zip(axes, places, strict=True)], dim=1)


def _probes(axes: Sequence[Tensor], margins: Tensor, grid: Grid) -> Tensor:
    """Nodes that only test the bound, at the grid's own spacing: around the lattice's dips, and in pairs all over."""
    last, units = torch.tensor(grid.shape) - 1, torch.eye(3, dtype=torch.int64)
    turns = torch.arange(1, 1 + margins.numel() // _LATTICE_NODES_PER_PAIR)
    scattered = ((turns[:, None] * torch.tensor(_SCATTER, dtype=torch.float64)).frac() * last).long()
    pairs = torch.cat([scattered, scattered + units[turns % 3]]).to(margins.device)
    around = _deepest_dips(axes, margins, grid.spacing)[:, None] + torch.cat([units, -units]).to(
        margins.device
    )
    i, j, k = torch.cat([pairs, around.view(-1, 3)]).clamp_min_(0).minimum(last.to(margins.device)).unbind(1)
    return (i * grid.shape[1] + j) * grid.shape[2] + k


class NarrowBand:
    def __init__(
        self,
        samples: NodeSamples,
        grid: Grid,
        level_set: LevelSet,
        lipschitz: float,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """Samples the lattice. The field's points have this dtype and device."""
        self.samples, self.grid, self.level_set, self.lipschitz = samples, grid, level_set, lipschitz
        self.strides = (grid.shape[1] * grid.shape[2], grid.shape[2], 1)
        # Cells have power-of-two sizes, and are cut off at the grid's far border.
        self.sizes = [1 << (n - 2).bit_length() for n in grid.shape]
        fewest, most = _LATTICE_CELLS
        wanted = min(max(math.prod(grid.shape) // 8**3, fewest), most)
        while max(self.sizes) > 1 and 1.5 * math.prod(map(len, self._starts())) < wanted:
            self.sizes[self._longest_axis()] //= 2
        axes = [torch.tensor([*starts, starts.stop], device=device) for starts in self._starts()]
        values = samples.add(lattice_nodes(axes, grid.shape))
        axes = [axis.to(values.device) for axis in axes]
        # Positions are rounded before the field sees them, and its values after.
        reach = lipschitz * max(map(abs, grid.lower + grid.upper))
        precision = max(torch.finfo(x).eps for x in (dtype, values.dtype))
        self.rounding = 16 * precision * (reach + abs(level_set.level))
        self.relative_rounding = 8 * torch.finfo(values.dtype).eps
        margins = self._margins(values)
        self.probes = _probes(axes, margins, grid)
        self.origins = torch.stack(torch.meshgrid([axis[:-1].int() for axis in axes], indexing="ij")).flatten(
            1
        )
        self.margins = margins.unfold(0, 2, 1).unfold(1, 2, 1).unfold(2, 2, 1).flatten(0, 2).movedim(0, -1)
        self.lattice_cells = self.margins.flatten(0, 2), self._shortest_side()

    def _starts(self) -> list[range]:
        return [range(0, n - 1, size) for n, size in zip(self.grid.shape, self.sizes, strict=True)]

    def _longest_axis(self) -> int:
        return max(range(3), key=lambda a: (self.sizes[a] > 1, self.sizes[a] * self.grid.spacing[a]))

    def _shortest_side(self) -> float:
        return min(min(self.sizes[a], self.grid.shape[a] - 1) * self.grid.spacing[a] for a in range(3))

    def _nodes(self, steps: Sequence[Sequence[int]]) -> Tensor:
        """(x, y, z, cells): the nodes at each of these steps from the cells' origins, along each axis."""
        x, y, z = (
            torch.stack([origin + step for step in along]).clamp_max_(count - 1).long() * stride
            for origin, along, count, stride in zip(
                self.origins, steps, self.grid.shape, self.strides, strict=True
            )
        )
        return x[:, None, None] + y[:, None] + z

    def _margins(self, values: Tensor) -> Tensor:
        """Each is made smaller by as much as rounding may have added to it."""
        return self.level_set.margins(values) * (1 - self.relative_rounding)

    def _change(self, *cells: float) -> float:
        """The most that the field can change over so many cells along each axis.

        It allows more than `_check_bound` does, so that what passes that test cannot mislead the search.
        """
        distance = math.hypot(*(n * step for n, step in zip(cells, self.grid.spacing, strict=True)))
        return 1.002 * self.lipschitz * distance + 1.25 * self.rounding

    def _middles(self, axis: int, near: Tensor, far: Tensor, wanted: float) -> Tensor:
        """The margins halfway along each cell's four edges on this axis. Those not above `wanted` are sampled."""
        half = self.sizes[axis] // 2
        better = torch.where(near.abs() > far.abs(), near, far)
        bound = better.abs() - self._change(*(half * (a == axis) for a in range(3)))
        # In a cell that the border cuts off before its middle, the far corners stand for it.
        whole = self.origins[axis] + half < self.grid.shape[axis] - 1
        sampled = (~(bound > wanted) | (self.origins.shape[1] < _ALWAYS_SAMPLED)) & whole
        places = sampled.reshape(-1).nonzero()[:, 0]
        steps = [(half,) if a == axis else (0, size) for a, size in enumerate(self.sizes)]
        distinct, repeats = self._nodes(steps).view(-1).index_select(0, places).unique(return_inverse=True)
        margins = self._margins(self.samples.add(distinct)).index_select(0, repeats).to(bound.dtype)
        implied = torch.where(whole, bound.copysign_(better), far)
        return implied.reshape(-1).index_copy_(0, places, margins).view(bound.shape)

    def _halve(self, axis: int) -> None:
        """It waits for a GPU three times: for the edges to sample, their distinct nodes, and the cells kept."""
        halved = [size // 2 if a == axis else size for a, size in enumerate(self.sizes)]
        # No node of a new cell is further than this from its nearest corner.
        wanted = self._change(*(size // 2 for size in halved)) if max(halved) > 1 else 0
        count = self.origins.shape[1]
        near, far = self.margins.movedim(axis, 0).contiguous().view(2, 4, count)
        del self.margins
        # Three planes of corners follow each other. Child i lies between columns i and i + count.
        margins = torch.cat([near, self._middles(axis, near, far, wanted), far], 1)
        del near, far
        low, high = margins.amin(0), margins.amax(0)
        outside = torch.minimum(low[:-count], low[count:]) >= wanted
        inside = torch.maximum(high[:-count], high[count:]) < -wanted
        origins = self.origins.repeat(1, 2)
        origins[axis, count:].add_(halved[axis])
        if self.level_set.close:  # The cells inside that touch the border hold the caps.
            for origin, size, nodes in zip(origins, halved, self.grid.shape, strict=True):
                inside &= (origin > 0) & (origin < nodes - 1 - size)
        kept = (~(outside | inside) & (origins[axis] < self.grid.shape[axis] - 1)).nonzero()[:, 0]
        self.margins = (
            _columns(margins, torch.cat([kept, kept + count])).view(2, 2, 2, len(kept)).movedim(2, axis)
        )
        self.origins, self.sizes = _columns(origins, kept), halved

    def _triangulate(self) -> Crossings:
        cells, order = self._nodes([(0,)] * 3).view(-1).sort()
        corners = self.margins.flatten(0, 2)
        bits = torch.stack([(corner < 0).to(torch.uint8) << c for c, corner in enumerate(corners)])
        cases = bits.sum(0, dtype=torch.uint8).masked_fill_(corners.amax(0).isnan(), 0)
        return triangulate_cells(cells, cases.index_select(0, order), self.grid.shape, self.level_set.close)

    def _error(self, evidence: str) -> ValueError:
        return ValueError(
            f"the field changes faster than lipschitz={self.lipschitz} allows: {evidence}. Give a larger bound, "
            "coarse= or neither. An open mesh's SDF jumps, and an interpolated grid can be steeper than 1"
        )

    def _check_bound(self) -> None:
        nodes, values = self.samples.all()
        margins, grid = self.level_set.margins(values), self.grid
        pairs = find_steep_pairs(
            nodes, margins, grid, 1.001 * self.lipschitz, self.rounding, self.relative_rounding
        )
        if len(pairs) == 0:
            return
        indices = [
            nodes[pairs].cpu() // stride % n for stride, n in zip(self.strides, grid.shape, strict=True)
        ]
        offsets = torch.stack(
            [(x[:, 0] - x[:, 1]).double() * h for x, h in zip(indices, grid.spacing, strict=True)]
        )
        slopes = margins[pairs].cpu().double().diff()[:, 0].abs() / offsets.norm(dim=0)
        steepest = int(slopes.argmax())
        place = ", ".join(
            f"{grid.lower[a] + int(indices[a][steepest, 0]) * grid.spacing[a]:.3g}" for a in range(3)
        )
        raise self._error(f"its slope is at least {float(slopes[steepest]):.4g} near ({place})")

    def _check_flat_field_is_empty(self) -> None:
        """A saturated field shows its slope only at its surface, so every node is read, in bounded memory."""
        corners, side = self.lattice_cells
        if (corners.amax(0) - corners.amin(0)).median() > self.lipschitz * side / 2:
            return
        total, device = math.prod(self.grid.shape), corners.device
        inside = outside = torch.zeros((), dtype=torch.bool, device=device)
        for begin in range(0, total, _NODES_PER_SCAN):
            nodes = torch.arange(begin, min(begin + _NODES_PER_SCAN, total), device=device)
            margins = self.level_set.margins(self.samples.evaluate(nodes))
            inside, outside = inside | (margins < 0).any(), outside | (margins >= 0).any()
        if inside & outside:
            raise self._error("it has a surface where the bound rules one out")

    def _sampled_surface(self) -> tuple[Crossings, Tensor]:
        crossings = self._triangulate()
        ends = crossings.crossed_ends(self.level_set.close)
        values = self.samples.at(torch.cat([ends.view(-1), self.probes]))
        return crossings, values[: ends.numel()].view(-1, 2)

    def surface(self) -> tuple[Crossings, Tensor]:
        """The surface, and the values at the ends of its crossed edges. It raises if the bound proves false."""
        while max(self.sizes) > 1 and self.origins.shape[1]:
            self._halve(self._longest_axis())
        crossings, values = self._sampled_surface()
        if self.samples.all()[1].isnan().any():
            # A bound does not tell whether a node's value is defined.
            self.margins = self._margins(self.samples.at(self._nodes([(0, 1)] * 3)))
            crossings, values = self._sampled_surface()
        self._check_bound()
        if len(values) == 0:
            self._check_flat_field_is_empty()
        return crossings, values
