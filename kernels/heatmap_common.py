"""How heatmap kernels address maps, and merge the records of a map's blocks.

A program holds ROWS maps by BLOCK entries in registers, and writes one float64 record per map and block.
Axes count from the fastest. The shape of a map is fixed at compile time.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import block_range, ceil_div, launch, power_of_two, real_type

INFINITY = tl.constexpr(math.inf)
# A record: the first 12 fields are those of ops/heatmap_common.py before division by the total.
TOP, TOTAL, MEAN, FIRST, SPREAD, ABOVE, RECORD = map(tl.constexpr, (0, 1, 2, 5, 6, 12, 16))
_MERGED_AT_ONCE = 64


class Blocks:
    """The division of a batch of maps among programs."""

    def __init__(self, logits: Tensor, ndim: int, heavy: bool) -> None:
        self.logits, self.ndim = logits, ndim
        self.sizes = (1,) * (3 - ndim) + tuple(logits.shape[-ndim:])
        self.entries = math.prod(self.sizes)
        self.maps = logits.numel() // self.entries
        # Kernels that keep many values per entry, or wide ones, take fewer entries.
        capacity = (1024 if heavy else 4096) // (2 if logits.dtype == torch.float64 else 1)
        self.block = power_of_two(self.entries, 16, capacity)
        self.rows = max(min(capacity, 1024) // self.block, 1)
        self.count = ceil_div(self.entries, self.block)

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
            None if betas is None else betas.contiguous(),
            beta,
            *arguments,
            WIDTH=self.sizes[2],
            HEIGHT=self.sizes[1],
            ENTRIES=self.entries,
            ROWS=self.rows,
            BLOCK=self.block,
            REAL=real_type(self.logits),
            num_warps=8,
            **constants,
        )

    def merge(self, records: Tensor, betas: Tensor | None, beta: float, **constants: Any) -> Tensor:
        """Merge each map's records into one."""
        while records.shape[1] > 1:
            count = records.shape[1]
            merged = records.new_empty((self.maps, ceil_div(count, _MERGED_AT_ONCE), RECORD.value))
            arguments = merged, count, None if betas is None else betas.contiguous(), beta
            sizes = {"COUNT": _MERGED_AT_ONCE, "REAL": real_type(self.logits), "num_warps": 1}
            launch(_merge, self.maps * merged.shape[1], records, *arguments, **sizes, **constants)
            records = merged
        return records


def padded_affine(affine: Sequence[float]) -> list[float]:
    return [*affine, *[0.0] * (6 - len(affine))]


@triton.jit
def pick(AXIS: tl.constexpr, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.full((), first if AXIS == 0 else second if AXIS == 1 else third, tl.float64)


@triton.jit
def locate(maps: tl.tensor, ENTRIES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's maps (ROWS,), entries (1, BLOCK), the mask of both, and its index among the blocks."""
    BLOCKS: tl.constexpr = (ENTRIES + BLOCK - 1) // BLOCK
    block = tl.program_id(0) % BLOCKS
    row = block_range(tl.program_id(0) // BLOCKS, ROWS)
    entry = block_range(block, BLOCK)[None, :]
    if ENTRIES < 2**30:
        entry = entry.to(tl.int32)  # Division by the width is far cheaper in 32 bits.
    return row, entry, (row < maps)[:, None] & (entry < ENTRIES), row * BLOCKS + block


@triton.jit
def coordinate(entry: tl.tensor, AXIS: tl.constexpr, WIDTH: tl.constexpr, HEIGHT: tl.constexpr) -> tl.tensor:
    if AXIS == 0:
        index = entry % WIDTH
    elif AXIS == 1:
        index = entry // WIDTH % HEIGHT
    else:
        index = entry // WIDTH // HEIGHT
    return index


@triton.jit
def offsets(
    strides: tl.tuple,
    row: tl.tensor,
    entry: tl.tensor,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> tl.tensor:
    if strides is None:
        result = row[:, None] * ENTRIES + entry
    else:
        result = (row // strides[0] * strides[1] + row % strides[0] * strides[2])[:, None]
        for axis in tl.static_range(3):
            result = result + coordinate(entry, axis, WIDTH, HEIGHT).to(tl.int64) * strides[5 - axis]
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
def load_logits(pointers: tl.tensor, mask: tl.tensor, beta: tl.tensor) -> tl.tensor:
    """Negated where beta is negative, except for the masks."""
    h = tl.where(mask, tl.load(pointers, mask=mask, other=0).to(beta.dtype), -INFINITY)
    return tl.where((beta[:, None] < 0) & (h != -INFINITY), -h, h)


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


@triton.jit
def _merge(
    records: tl.tensor,
    merged: tl.tensor,
    count: tl.tensor,
    betas: tl.tensor,
    beta: tl.float64,
    COUNT: tl.constexpr,
    REAL: tl.constexpr,
    AXES: tl.constexpr,
    SURVEY: tl.constexpr = False,
    SECOND: tl.constexpr = False,
    DEBIAS: tl.constexpr = False,
) -> None:
    groups = tl.cdiv(count, COUNT)
    program = tl.program_id(0).to(tl.int64)
    part = block_range(program % groups, COUNT)
    live = part < count
    source = records + (program // groups * count + part) * RECORD
    target = merged + program * RECORD
    tops = tl.load(source + TOP, mask=live, other=-INFINITY)
    top = tl.max(tops)
    factor = tl.where(live, 1.0, 0.0).to(tl.float64)
    origin = tl.zeros_like(top)
    if SURVEY:
        origin = tl.where(tl.abs(top) < INFINITY, top, 0)  # The mean of a flat map must equal its top.
    else:
        _, size = sharpness(betas, beta, program // groups + tl.zeros_like(part), live, REAL)
        factor = tl.where(tops == top, factor, tl.exp(size.to(tl.float64) * (tops - top)))
    weight = field(source, TOTAL, live) * factor
    total = tl.sum(weight)
    share = weight / tl.where(total == 0, 1, total)
    tl.store(target + TOP, top)
    tl.store(target + TOTAL, total)
    if SURVEY or SECOND:
        tl.store(target + FIRST, tl.min(tl.where(live & (tops == top), field(source, FIRST, live), INFINITY)))
    for i in tl.static_range(AXES):
        along_i = field(source, MEAN + i, live) - origin
        mean_i = tl.sum(share * along_i)
        tl.store(target + MEAN + i, origin + mean_i)
        if SECOND:
            for j in tl.static_range(i + 1):
                along_j = field(source, MEAN + j, live)
                between = weight * (along_i - mean_i) * (along_j - tl.sum(share * along_j))
                within = field(source, SPREAD + i * (i + 1) // 2 + j, live) * factor
                tl.store(target + SPREAD + i * (i + 1) // 2 + j, tl.sum(within + between))
    if DEBIAS:
        for i in tl.static_range(AXES + 1):
            tl.store(target + ABOVE + i, tl.sum(field(source, ABOVE + i, live)))
