"""How the sparse kernels divide rows among programs.

A program holds ROWS rows by WIDTH channels for each of ITEMS batch items, which share each load of an index.
The items are a tuple, not an axis, since Triton would spread an axis over the threads.
"""

import functools
import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from geomops.kernels.launch import ceil_div, power_of_two, real_type

LEAST_LONG_ROW = tl.constexpr(32)


@triton.jit
def locate(
    block: tl.tensor, items: tl.tensor, rows: tl.tensor, ITEMS: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """The items, the rows and their block. Spare items repeat the last, and so write what it writes."""
    row_block, first_item = block % tl.cdiv(rows, ROWS), (block // tl.cdiv(rows, ROWS)).to(tl.int64) * ITEMS
    group = ()
    for i in tl.static_range(ITEMS):
        group += (tl.minimum(first_item + i, items - 1),)
    return group, (row_block * ROWS + tl.arange(0, ROWS))[:, None], row_block


@triton.jit
def row_range(starts: tl.tensor, row: tl.tensor, rows: tl.tensor, entries: tl.tensor) -> tl.tuple:
    """Each row's first entry and length, and whether they are out of range."""
    first = tl.load(starts + row, mask=row < rows, other=0)
    end = tl.load(starts + row + 1, mask=row < rows, other=0)
    broken = (first < 0) | (end < first) | (end > entries)
    return first, tl.where(broken, 0, end - first), broken


@triton.jit
def next_long_row(
    length: tl.tensor, row: tl.tensor, rows: tl.tensor, after: tl.tensor, LONG: tl.constexpr
) -> tl.tensor:
    """The next long row, or `rows` if there is none. It would stall its block, so all lanes share it."""
    return tl.min(tl.where((length > LONG) & (row > after), row, rows))


@triton.jit
def of_item(
    values: tl.tensor, stride: tl.tensor, item: tl.tensor, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Loads one item's weights, scales or targets. A stride of None means that all items share them."""
    if stride is not None:
        values += item * stride
    return tl.load(values + index, mask=mask, other=0)


def rows_and_stride(values: Tensor | None, items: int) -> tuple[Tensor | None, int | None]:
    if values is None or values.dim() == 1:
        return values, None
    rows = values.reshape(items, values.shape[-1])
    return rows, (rows.stride(0) or None) if items > 1 else None


class _Tile(NamedTuple):
    items: int
    rows: int
    width: int
    warps: int
    unroll: int


@functools.cache
def _tile(channels: int) -> _Tile:
    """The tile for a large batch. A small one has the same rows, so that an item's bits do not change."""
    width = power_of_two(channels, 1, 64)
    if width <= 8:
        return _Tile(items=4, rows=128 // width, width=width, warps=4, unroll=4)
    return _Tile(items=1, rows=1024 // width, width=width, warps=4, unroll=4)


class Plan:
    """The leading arguments, the constants and the number of programs of a launch."""

    def __init__(
        self, x: Tensor, starts: Tensor, columns: Tensor, weights: Any, scale: Any, item_scale: Any
    ) -> None:
        *batch, sources, channels = x.shape
        self.items, rows, tile = math.prod(batch), starts.numel() - 1, _tile(channels)
        group = tile.items if self.items >= tile.items else 1
        self.row_blocks, self.channel_blocks = ceil_div(rows, tile.rows), ceil_div(channels, tile.width)
        self.blocks = ceil_div(self.items, group) * self.row_blocks
        factors = *rows_and_stride(weights, self.items), *rows_and_stride(scale, self.items), item_scale
        self.arguments = x, starts, columns, *factors, self.items, rows, columns.numel(), sources
        self.constants = {
            "CHANNELS": channels,
            "ITEMS": group,
            "ROWS": tile.rows,
            "WIDTH": tile.width,
            "UNROLL": tile.unroll,
            "REAL": real_type(x),
            "num_warps": tile.warps,
            "maxnreg": 128,  # Left to itself, ptxas spills to reach a round number of registers.
            "enable_fp_fusion": False,  # Without fusion, the loss of a mesh against itself is exactly zero.
        }
