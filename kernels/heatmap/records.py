"""The float64 record that sums up a block of a map, and the merging of a map's records."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from geomops.kernels.launch import block_range, ceil_div, launch, real_type

from .common import INFINITY, Blocks, field, sharpness
from .layouts import Layout

# `spread` sums the weighted products of distances from the mean, and `above` is as in Record.
_LAYOUT = Layout(top=1, total=1, mean=3, first=1, spread=6, above=4)
TOP, TOTAL, MEAN, FIRST, SPREAD, ABOVE = (tl.constexpr(_LAYOUT[name]) for name in _LAYOUT.widths)
RECORD = tl.constexpr(_LAYOUT.size)
MOST_MERGED = 1024


class Record(NamedTuple):
    """A record in registers, with one value per map. What the options do not need is left empty."""

    top: tl.tensor
    total: tl.tensor
    first: tl.tuple  # The index of the first maximum.
    means: tl.tuple  # Per axis.
    spreads: tl.tuple  # The lower triangle, by rows.
    above: tl.tuple  # The count of the entries above the debias cut, then their summed coordinates.


@triton.jit
def _store_fields(target: tl.tensor, values: tl.tuple, live: tl.tensor) -> None:
    for i in tl.static_range(len(values)):
        tl.store(target + i, values[i], mask=live)


@triton.jit
def store_record(target: tl.tensor, record: Record, live: tl.tensor) -> None:
    _store_fields(target + TOP, (record.top, record.total), live)
    _store_fields(target + FIRST, record.first, live)
    _store_fields(target + MEAN, record.means, live)
    _store_fields(target + SPREAD, record.spreads, live)
    _store_fields(target + ABOVE, record.above, live)


@triton.jit
def merge_records(
    records: tl.tensor,
    live: tl.tensor,
    size: tl.tensor,
    MEANS: tl.constexpr,
    SUMMARY: tl.constexpr,
    SECOND: tl.constexpr,
    DEBIAS: tl.constexpr,
) -> Record:
    """Merges (1, COUNT) records of one map, whose beta has this size.

    A SUMMARY counts every finite entry alike. Other records weigh entries relative to their own top.
    """
    tops = tl.load(records + TOP, mask=live, other=-INFINITY)
    top = tl.max(tops, axis=1)
    factor = tl.where(live, 1.0, 0.0).to(tl.float64)
    origin = tl.zeros_like(top)
    if SUMMARY:
        # Counting from the top makes the mean of a flat map equal its top exactly.
        origin = tl.where(tl.abs(top) < INFINITY, top, 0)
    else:
        factor = tl.where(tops == top, factor, tl.exp(size * (tops - top).to(size.dtype)).to(tl.float64))
    weight = field(records, TOTAL, live) * factor
    total = tl.sum(weight, axis=1)
    fraction = weight * (1 / tl.where(total == 0, 1, total))
    first, means, spreads, above = (), (), (), ()
    if SUMMARY or SECOND:
        first = (tl.min(tl.where(live & (tops == top), field(records, FIRST, live), INFINITY), axis=1),)
    for i in tl.static_range(MEANS):
        along = field(records, MEAN + i, live)
        means += (origin + tl.sum(fraction * (along - origin), axis=1),)
        if SECOND:
            for j in tl.static_range(i + 1):
                between = weight * (along - means[i]) * (field(records, MEAN + j, live) - means[j])
                within = field(records, SPREAD + i * (i + 1) // 2 + j, live) * factor
                spreads += (tl.sum(within + between, axis=1),)
    if DEBIAS:
        for i in tl.static_range(MEANS + 1):
            above += (tl.sum(field(records, ABOVE + i, live), axis=1),)
    return Record(top, total, first, means, spreads, above)


@triton.jit(do_not_specialize=["count"])
def _merge(
    records: tl.tensor,
    merged: tl.tensor,
    count: tl.tensor,
    betas: tl.tensor,
    beta: tl.float64,
    COUNT: tl.constexpr,
    REAL: tl.constexpr,
    MEANS: tl.constexpr,
    SUMMARY: tl.constexpr = False,
    SECOND: tl.constexpr = False,
    DEBIAS: tl.constexpr = False,
) -> None:
    groups = tl.cdiv(count, COUNT)
    program = block_range(tl.program_id(0), 1)
    row, part = program // groups, block_range(tl.program_id(0) % groups, COUNT)[None, :]
    _, size = sharpness(betas, beta, row, row >= 0, REAL)
    sources = records + (row * count + part) * RECORD
    record = merge_records(sources, part < count, size, MEANS, SUMMARY, SECOND, DEBIAS)
    store_record(merged + program * RECORD, record, row >= 0)


def merge_sizes(count: int) -> dict[str, int]:
    return {"COUNT": 64, "num_warps": 1} if count <= 64 else {"COUNT": MOST_MERGED, "num_warps": 8}


def merge(blocks: Blocks, records: Tensor, leave: int = 1, **constants: Any) -> Tensor:
    """Merge each map's records until at most `leave` are left."""
    while (count := records.shape[1]) > leave:
        groups = ceil_div(count, MOST_MERGED)
        merged = records.new_empty((blocks.maps, groups, RECORD.value))
        constants |= {"REAL": real_type(blocks.logits), **merge_sizes(count)}
        launch(_merge, blocks.maps * groups, records, merged, count, blocks.betas, blocks.beta, **constants)
        records = merged
    return records
