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
# A program holds at most the first number of float32 entries. It takes enough small maps to reach the second.
_MOST_ENTRIES, _LEAST_ENTRIES = 4096, 1024
_ENTRIES_PER_WARP, _HEAVY_ENTRIES_PER_WARP = 1024, 256

# The decorator of the kernels that Blocks.launch runs.
over_blocks = triton.jit(do_not_specialize=["maps", "runs", "height", "depth"])


class Blocks:
    """The division of a batch of maps among programs."""

    def __init__(self, logits: Tensor, betas: Tensor | None, beta: float, ndim: int, heavy: bool) -> None:
        """A `heavy` kernel keeps many values per entry."""
        self.logits, self.beta, self.ndim = logits, beta, ndim
        self.betas = None if betas is None else betas.contiguous()
        self.sizes = depth, height, width = (1,) * (3 - ndim) + logits.shape[-ndim:]
        entries, size = depth * height * width, logits.element_size()
        self.maps = logits.numel() // entries
        words = 2 if size == 8 else 1
        is_contiguous = logits.is_contiguous()
        channels_last = not is_contiguous and logits.dim() > ndim and logits.stride(-ndim - 1) == 1
        least_rows = _SECTOR_BYTES // size if channels_last else 1
        self.block = power_of_two(
            entries, 16, _MOST_ENTRIES // words // least_rows // (1 if is_contiguous else 2)
        )
        self.rows = max(_LEAST_ENTRIES // self.block, least_rows)
        self.count = ceil_div(entries, self.block)
        run = _VECTOR_BYTES // size if width * size % _VECTOR_BYTES == 0 else 1
        self.shape = width // run, height, depth
        # A thread that keeps many values per entry, or an address for each, takes fewer entries.
        per_warp = _HEAVY_ENTRIES_PER_WARP if heavy or run == 1 or not is_contiguous else _ENTRIES_PER_WARP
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
        """The tensor with two batch axes, which channels-last needs, and its strides unless it is contiguous."""
        if tensor is None or tensor.is_contiguous():
            return tensor, None
        inner = tensor.shape[-self.ndim - 1] if tensor.dim() > self.ndim else 1
        maps = tensor.reshape(self.maps // inner, inner, *self.sizes)
        return maps, (inner, *maps.stride())

    @contextlib.contextmanager
    def output(self, tensor: Tensor | None) -> Iterator[tuple[Any, ...]]:
        """Yields the `view` to write to, and copies it back if reshaping had to copy."""
        maps, strides = self.view(tensor)
        yield maps, strides
        if tensor is not None and maps is not None and maps.data_ptr() != tensor.data_ptr():
            tensor.copy_(maps.reshape(tensor.shape))

    @contextlib.contextmanager
    def summed_into(self, per_map: Tensor | None) -> Iterator[Tensor | None]:
        """Yields room for one number per block, and then sums each map's into `per_map`, if there is one."""
        if per_map is None:
            yield None
            return
        parts = self.new()
        yield parts
        per_map.copy_(parts.sum(1).view(per_map.shape))

    def new(self, *fields: int) -> Tensor:
        """Room for that many float64 fields per block."""
        return self.logits.new_empty((self.maps, self.count, *fields), dtype=torch.float64)

    def launch(self, kernel: Any, *arguments: Any, **constants: Any) -> None:
        """Runs a kernel whose first parameters are logits, strides, maps, runs, height, depth, betas, beta."""
        launch(
            kernel,
            ceil_div(self.maps, self.rows) * self.count,
            *self.view(self.logits),
            self.maps,
            *self.shape,
            self.betas,
            self.beta,
            *arguments,
            **self.constants,
            **constants,
        )


class Block(NamedTuple):
    """The entries that one program holds."""

    row: tl.tensor  # (ROWS,) the index of each map.
    live: tl.tensor  # (ROWS,) which of them exist.
    slot: tl.tensor  # (ROWS,) the block's index among those of all maps.
    entry: tl.tensor  # (1, BLOCK) the index of each entry within its map.
    mask: tl.tensor  # (ROWS, BLOCK) which entries exist.
    start: tl.tensor  # The index of the block's first entry.
    entries: tl.tensor  # The number of entries in a whole map.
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
    """The scale and offset of three axes, since a kernel has parameters for that many."""
    return [*affine, *[0.0] * (6 - len(affine))]


def inverse_affine(affine: Sequence[float]) -> list[float]:
    """The same, with pixels per unit in place of each scale."""
    inverse = padded_affine(affine)
    inverse[::2] = [1 / scale if scale else 0.0 for scale in inverse[::2]]
    return inverse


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
    # Dividing by RUN first lets the entries of a run use one division between them.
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
    """The entries, negated where beta is negative, except for the masks."""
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
