"""How heatmap kernels address maps.

A program holds ROWS maps by BLOCK entries in registers. Axes count from the fastest. The sizes of a map are
run-time values, so that a new size compiles nothing: its width is `runs` runs of RUN entries.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from geomops.kernels.launch import block_range, ceil_div, launch, power_of_two, real_type

INFINITY = tl.constexpr(math.inf)
_VECTOR_BYTES, _SECTOR_BYTES = 16, 32
# The float32 entries of a program, and the fewest that it takes of small maps.
_MOST_ENTRIES, _LEAST_ENTRIES = 4096, 1024
_ENTRIES_PER_WARP, _HEAVY_ENTRIES_PER_WARP = 1024, 256

# For a kernel whose first parameters are those that Blocks.launch fills.
over_blocks = triton.jit(do_not_specialize=["maps", "runs", "height", "depth"])


class Blocks:
    """The division of a batch of maps among programs."""

    def __init__(self, logits: Tensor, ndim: int, heavy: bool) -> None:
        self.logits, self.ndim = logits, ndim
        self.sizes = depth, height, width = (1,) * (3 - ndim) + logits.shape[-ndim:]
        entries, size = depth * height * width, logits.element_size()
        self.maps = logits.numel() // entries
        words = 2 if size == 8 else 1
        is_packed = logits.is_contiguous()
        channels_last = not is_packed and logits.dim() > ndim and logits.stride(-ndim - 1) == 1
        least_rows = _SECTOR_BYTES // size if channels_last else 1
        self.block = power_of_two(
            entries, 16, _MOST_ENTRIES // words // least_rows // (1 if is_packed else 2)
        )
        self.rows = max(_LEAST_ENTRIES // self.block, least_rows)
        self.count = ceil_div(entries, self.block)
        run = _VECTOR_BYTES // size if width * size % _VECTOR_BYTES == 0 else 1
        self.shape = width // run, height, depth
        # A thread that keeps many values per entry, or an address for each, takes fewer entries.
        per_warp = _HEAVY_ENTRIES_PER_WARP if heavy or run == 1 or not is_packed else _ENTRIES_PER_WARP
        self.constants = {
            "AXES": ndim,
            "RUN": run,
            "INDEX": tl.uint32 if entries < 2**30 else tl.int64,
            "ROWS": self.rows,
            "BLOCK": self.block,
            "REAL": real_type(logits),
            "num_warps": max(self.rows * self.block * words // per_warp, 1),
            "maxnreg": 128 if heavy else None,  # Left to itself, ptxas spills to reach a round number.
        }

    def view(self, tensor: Tensor | None) -> tuple[Tensor | None, tuple[int, ...] | None]:
        """The tensor with two batch axes, which channels-last needs, and its strides unless it is packed."""
        if tensor is None or tensor.is_contiguous():
            return tensor, None
        inner = tensor.shape[-self.ndim - 1] if tensor.dim() > self.ndim else 1
        maps = tensor.reshape(self.maps // inner, inner, *self.sizes)
        return maps, (inner, *maps.stride())

    @contextlib.contextmanager
    def output(self, tensor: Tensor | None) -> Iterator[tuple[Any, ...]]:
        maps, strides = self.view(tensor)
        yield maps, strides
        if tensor is not None and maps is not None and maps.data_ptr() != tensor.data_ptr():
            tensor.copy_(maps.reshape(tensor.shape))

    def new(self, *fields: int) -> Tensor:
        return self.logits.new_empty((self.maps, self.count, *fields), dtype=torch.float64)

    def launch(
        self, kernel: Any, betas: Tensor | None, beta: float, *arguments: Any, **constants: Any
    ) -> None:
        launch(
            kernel,
            ceil_div(self.maps, self.rows) * self.count,
            *self.view(self.logits),
            self.maps,
            *self.shape,
            None if betas is None else betas.contiguous(),
            beta,
            *arguments,
            **self.constants,
            **constants,
        )


class Block(NamedTuple):
    """A program's share of the maps."""

    row: tl.tensor  # (ROWS,) the maps.
    live: tl.tensor  # (ROWS,) which of them exist.
    slot: tl.tensor  # (ROWS,) the block's index among those of all maps.
    entry: tl.tensor  # (1, BLOCK)
    mask: tl.tensor  # (ROWS, BLOCK)
    start: tl.tensor  # The first entry.
    entries: tl.tensor  # In a whole map.
    position: tl.tuple  # (1, BLOCK) per axis, in pixels.
    width: tl.tensor
    height: tl.tensor


@triton.jit
def _position(
    entry: tl.tensor, line: tl.tensor, width: tl.tensor, height: tl.tensor, AXES: tl.constexpr
) -> tl.tuple:
    SIGNED: tl.constexpr = tl.int64 if entry.dtype == tl.int64 else tl.int32
    position = ((entry if AXES == 1 else entry - line * width).to(SIGNED),)
    if AXES == 2:
        position += (line.to(SIGNED),)
    elif AXES == 3:
        position += ((line % height).to(SIGNED), (line // height).to(SIGNED))
    return position


@triton.jit
def position_of(block: Block, entry: tl.tensor) -> tl.tuple:
    return _position(entry, entry // block.width, block.width, block.height, len(block.position))


def padded_affine(affine: Sequence[float]) -> list[float]:
    return [*affine, *[0.0] * (6 - len(affine))]


@triton.jit
def pick(AXIS: tl.constexpr, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.full((), first if AXIS == 0 else second if AXIS == 1 else third, tl.float64)


@triton.jit
def locate(
    maps: tl.tensor,
    runs: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    AXES: tl.constexpr,
    RUN: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Block:
    runs, height = runs.to(INDEX), height.to(INDEX)
    entries = runs * height * depth.to(INDEX) * RUN
    blocks = ((entries + (BLOCK - 1)) // BLOCK).to(tl.int32)
    block = tl.program_id(0) % blocks
    row = block_range(tl.program_id(0) // blocks, ROWS)
    start = block.to(INDEX) * BLOCK
    entry = start + tl.arange(0, BLOCK).to(INDEX)[None, :]
    mask = (row < maps)[:, None] & (entry < entries)
    # The entries of one run share their divisions.
    position = _position(entry, entry // RUN // runs, runs * RUN, height, AXES)
    return Block(
        row, row < maps, row * blocks + block, entry, mask, start, entries, position, runs * RUN, height
    )


@triton.jit
def offsets(block: Block, strides: tl.tuple) -> tl.tensor:
    row = block.row
    if strides is None:
        result = row[:, None] * block.entries + block.entry
    else:
        result = (row // strides[0] * strides[1] + row % strides[0] * strides[2])[:, None]
        for axis in tl.static_range(len(block.position)):
            result = result + block.position[axis].to(tl.int64) * strides[5 - axis]
    return result


@triton.jit
def sharpness(
    betas: tl.tensor, beta: tl.tensor, row: tl.tensor, live: tl.tensor, REAL: tl.constexpr
) -> tl.tuple:
    """Each map's beta, and its size kept off zero and infinity so that masks stay masks."""
    if betas is None:
        value = tl.full(row.shape, beta, tl.float64).to(REAL)
    else:
        value = tl.load(betas + row, mask=live, other=1)
    size = tl.abs(value)
    return value, tl.where(size < 1e-30, 1e-30, tl.where(size > 1e38, 1e38, size))


@triton.jit
def load_logits(block: Block, logits: tl.tensor, strides: tl.tuple, beta: tl.tensor) -> tl.tensor:
    """Negated where beta is negative, except for the masks."""
    h = tl.load(logits + offsets(block, strides), mask=block.mask, other=-INFINITY).to(beta.dtype)
    if tl.min(beta) < 0:
        h = tl.where((beta[:, None] < 0) & (h != -INFINITY), -h, h)
    return h


@triton.jit
def below_top(h: tl.tensor, top: tl.tensor) -> tl.tensor:
    """h - top, which is 0 for the entries that reach an infinite top."""
    return tl.where(h == top[:, None], 0, h - top[:, None])


@triton.jit
def finite_part(shifted: tl.tensor) -> tl.tensor:
    return tl.where(shifted == -INFINITY, 0, shifted)


@triton.jit
def field(records: tl.tensor, index: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(records + index, mask=live, other=0)
