"""The tile sizes of the spiral kernels."""

import enum
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops.kernels.launch import ceil_div, power_of_two, real_type

_LEAST_BATCH = 8  # From this batch size on, a tile of the input's gradient spans several items.


class Pass(enum.IntEnum):
    FORWARD, INPUT, WEIGHT = range(3)


class Sizes(NamedTuple):
    """The most that a tile takes along each axis, and its launch options."""

    rows: int
    depth: int
    width: int
    warps: int = 4
    stages: int = 1
    items: int = 1
    programs: int = 1024  # The weight's gradient is split over about this many programs.


class Tiles(NamedTuple):
    items: int
    vertices: int
    column_blocks: int
    programs_per_split: int
    most_splits: int
    constants: dict[str, Any]

    def row_blocks(self, items: int, vertices: int) -> int:
        return ceil_div(items, self.items) * ceil_div(vertices, self.vertices)

    def splits(self, items: int, vertices: int) -> int:
        """The number of groups of rows that sum the weight's gradient separately."""
        return min(ceil_div(self.row_blocks(items, vertices), 4), self.most_splits)


def _sizes(which: Pass, size: int, channels: int, tensor_cores: bool) -> Sizes:
    if not tensor_cores:
        return Sizes(rows=32, depth=16, width=32)
    if which == Pass.WEIGHT:
        return Sizes(
            rows=64 if size == 2 else 32,
            depth=64,
            width=128 if size == 2 else 64,
            stages=3 if size == 2 and channels >= 64 else 1,
        )
    depth = 64 if size == 2 and channels > 32 else 32
    if which == Pass.INPUT:
        return Sizes(rows=64, depth=depth, width=128 if size == 2 else 64, items=_LEAST_BATCH)
    return Sizes(rows=64, depth=depth, width=128 if size == 2 else 64, stages=3 if channels >= depth else 1)


def choose_tiles(which: Pass, gathered: Tensor, slots: int, result: int, depthwise: bool) -> Tiles:
    *batch, _, channels = gathered.shape
    tf32 = gathered.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    batched = math.prod(batch) >= _LEAST_BATCH
    return _tiles(
        which, gathered.get_device(), gathered.dtype, tf32, batched, slots, channels, result, depthwise
    )


@functools.cache
def _tiles(
    which: Pass,
    device: int,
    dtype: torch.dtype,
    tf32: bool,
    batched: bool,
    slots: int,
    channels: int,
    result: int,
    depthwise: bool,
) -> Tiles:
    generation = 0 if torch.version.hip else torch.cuda.get_device_capability(device)[0]
    tensor_cores = generation >= 8 and dtype != torch.float64 and not depthwise
    sizes = _sizes(which, dtype.itemsize, channels, tensor_cores)
    if generation >= 12:  # On these cards, deeper pipelines and wider tiles spill registers.
        sizes = sizes._replace(stages=1, width=min(sizes.width, 64))
    items, width = sizes.items if batched else 1, power_of_two(result, 16, sizes.width)
    depth = (
        width if depthwise else power_of_two(slots * power_of_two(channels, 1, sizes.depth), 16, sizes.depth)
    )
    group = 1 if depthwise else depth // power_of_two(channels, 1, depth)
    steps = slots if depthwise else ceil_div(slots, group) * ceil_div(channels, depth // group)
    # Three TF32 products, of each number's leading and remaining digits, are as accurate as a float32 one.
    precision = ("tf32" if tf32 else "tf32x3") if tensor_cores and dtype == torch.float32 else "ieee"
    constants = {
        "SLOTS": slots,
        "GATHERED": channels,
        "RESULT": result,
        "ITEMS": items,
        "ROWS": sizes.rows,
        "GROUP": group,
        "DEPTH": depth,
        "WIDTH": width,
        "STEPS": steps,
        "REAL": real_type(torch.empty(0, dtype=dtype)),
        "PRECISION": precision,
        "DEPTHWISE": depthwise,
        "num_stages": sizes.stages,
        "num_warps": sizes.warps,
        "maxnreg": 255,  # Without a limit of its own, ptxas picks a lower one and spills.
    }
    column_blocks = ceil_div(result, width)
    per_split = column_blocks * (steps + 1)
    return Tiles(
        items, sizes.rows // items, column_blocks, per_split, max(sizes.programs // per_split, 1), constants
    )
