"""Finds a level set with no bound on the field: on a coarse lattice first, and then by following it.

The coarse cells whose corners lie on different sides are halved, and the crossed edges of the halves are sampled
in full. From then on, each crossed edge of the grid asks for the corners of the four cells around it, until none
is missing. So every piece of surface that has been touched is whole.
"""

import itertools
import math

import torch
from torch import Tensor

from geomops._runtime.memory import check_memory
from geomops._runtime.untraced import to_kernel_device
from geomops.common.marching_cubes import Crossings, LevelSet
from geomops.ops.field.node_bits import NodeBits, bits_shape
from geomops.prepared.grid import Grid

from .node_samples import NodeSamples, lattice_nodes

_UNDEFINED, _UNSAMPLED = 2, 3  # A node's side is one of these, 0 for outside, or 1 for inside.


def coarse_shape(grid: Grid, coarse: int) -> tuple[int, ...]:
    """`coarse` nodes along the longest side of the grid's box, and no wider gaps along the others."""
    sides = [b - a for a, b in zip(grid.lower, grid.upper, strict=True)]
    # Sides that are equal but for rounding get equally many nodes.
    cells = [math.ceil((coarse - 1) * side / max(sides) * (1 - 1e-9)) for side in sides]
    return tuple(min(count + 1, most) for count, most in zip(cells, grid.shape, strict=True))


class _Axis:
    """The coarse nodes along one axis, and the halved lattice, which has those and the nodes between them."""

    def __init__(self, count: int, coarse: int, device: torch.device) -> None:
        nodes = [round(n * (count - 1) / (coarse - 1)) for n in range(coarse)]
        halved = sorted({*nodes, *((a + b) // 2 for a, b in itertools.pairwise(nodes))})
        self.widest_gap = max(b - a for a, b in itertools.pairwise(halved))
        self.coarse, self.halved = torch.tensor(nodes, device=device), torch.tensor(halved, device=device)

    def spread(self, cells: Tensor, axis: int) -> Tensor:
        """From flags of the coarse cells along this axis to those of the halved lattice's nodes in them."""
        before, after = (
            (torch.searchsorted(self.coarse, self.halved, right=right) - 1).clamp_(0, len(self.coarse) - 2)
            for right in (False, True)
        )
        return cells.index_select(axis, before) | cells.index_select(axis, after)


class Following:
    def __init__(self, samples: NodeSamples, grid: Grid, level_set: LevelSet) -> None:
        self.samples, self.shape, self.level_set = samples, grid.shape, level_set

    def _sides(self, values: Tensor) -> Tensor:
        return (self.level_set.margins(values) < 0).to(torch.uint8).masked_fill_(values.isnan(), _UNDEFINED)

    def _sample_lattices(self, coarse: tuple[int, ...], device: torch.device) -> tuple[list[_Axis], Tensor]:
        """The side of each node of the halved lattice, which is sampled in the crossed coarse cells."""
        axes = [_Axis(*counts, device) for counts in zip(self.shape, coarse, strict=True)]
        known = self._sides(self.samples.add(lattice_nodes([axis.coarse for axis in axes], self.shape)))
        if known.device != axes[0].coarse.device:
            axes = [_Axis(*counts, known.device) for counts in zip(self.shape, coarse, strict=True)]
        least = most = known
        for a, count in enumerate(coarse):
            least = torch.minimum(least.narrow(a, 0, count - 1), least.narrow(a, 1, count - 1))
            most = torch.maximum(most.narrow(a, 0, count - 1), most.narrow(a, 1, count - 1))
        wanted = least != most
        for a, axis in enumerate(axes):
            wanted = axis.spread(wanted, a)
        sides = known.new_full(wanted.shape, _UNSAMPLED)
        known_at = lattice_nodes([torch.searchsorted(axis.halved, axis.coarse) for axis in axes], sides.shape)
        sides.view(-1).index_copy_(0, known_at.view(-1), known.view(-1))
        places = (wanted & (sides == _UNSAMPLED)).nonzero().unbind(1)
        return axes, sides.index_put_(places, self._sides(self.samples.add(self._nodes_at(axes, places))))

    def _nodes_at(self, axes: list[_Axis], places: tuple[Tensor, ...]) -> Tensor:
        i, j, k = (axis.halved[place] for axis, place in zip(axes, places, strict=True))
        return (i * self.shape[1] + j) * self.shape[2] + k

    def _inside_crossed_edges(self, axes: list[_Axis], sides: Tensor) -> Tensor:
        """The nodes between each two neighbours on the halved lattice that lie on different sides."""
        found = []
        for a, axis in enumerate(axes):
            near, far = (sides.narrow(a, start, len(axis.halved) - 1) for start in (0, 1))
            places = ((near != far) & (torch.maximum(near, far) != _UNSAMPLED)).nonzero().unbind(1)
            steps = torch.arange(1, axis.widest_gap, device=sides.device)
            nodes = self._nodes_at(axes, places)[:, None] + steps * math.prod(self.shape[a + 1 :])
            found.append(nodes[steps < axis.halved.diff()[places[a], None]])
        return torch.cat(found)

    def surface(self, coarse: tuple[int, ...], device: torch.device) -> Crossings:
        """From a first lattice of this shape. It waits for a GPU once per step along the surface."""
        check_memory(f"a grid of shape {self.shape}", 8 * math.prod(bits_shape(self.shape)), device)
        self.samples.add(self._inside_crossed_edges(*self._sample_lattices(coarse, device)))
        nodes, values = self.samples.all()
        nodes = to_kernel_device(nodes)
        bits = NodeBits(self.shape, self.level_set, like=nodes)
        while len(nodes := bits.follow(nodes, to_kernel_device(self._sides(values)))):
            values = self.samples.add(nodes)
        return Crossings(*(x.to(values.device) for x in bits.crossings()))
