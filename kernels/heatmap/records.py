"""The float64 record that sums up a block of a map, and the merging of a map's records."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from geomops.kernels.launch import block_range, ceil_div, launch, real_type

from .common import INFINITY, Blocks, field, sharpness

# The first 12 fields are those of ops/heatmap_common.py before division by the total.
TOP, TOTAL, MEAN, FIRST, SPREAD, ABOVE, RECORD = map(tl.constexpr, (0, 1, 2, 5, 6, 12, 16))
MOST_MERGED = 1024


class Record(NamedTuple):
    """The same in registers, with one value per map. What the options do not need is left empty."""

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
    SURVEY: tl.constexpr,
    SECOND: tl.constexpr,
    DEBIAS: tl.constexpr,
) -> Record:
    """Of (1, COUNT) records of one map, whose beta has this size."""
    tops = tl.load(records + TOP, mask=live, other=-INFINITY)
    top = tl.max(tops, axis=1)
    factor = tl.where(live, 1.0, 0.0).to(tl.float64)
    origin = tl.zeros_like(top)
    if SURVEY:
        origin = tl.where(tl.abs(top) < INFINITY, top, 0)  # The mean of a flat map must equal its top.
    else:
        factor = tl.where(tops == top, factor, tl.exp(size * (tops - top).to(size.dtype)).to(tl.float64))
    weight = field(records, TOTAL, live) * factor
    total = tl.sum(weight, axis=1)
    share = weight * (1 / tl.where(total == 0, 1, total))
    first, means, spreads, above = (), (), (), ()
    if SURVEY or SECOND:
        first = (tl.min(tl.where(live & (tops == top), field(records, FIRST, live), INFINITY), axis=1),)
    for i in tl.static_range(MEANS):
        along = field(records, MEAN + i, live)
        means += (origin + tl.sum(share * (along - origin), axis=1),)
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
    SURVEY: tl.constexpr = False,
    SECOND: tl.constexpr = False,
    DEBIAS: tl.constexpr = False,
) -> None:
    groups = tl.cdiv(count, COUNT)
    program = block_range(tl.program_id(0), 1)
    row, part = program // groups, block_range(tl.program_id(0) % groups, COUNT)[None, :]
    _, size = sharpness(betas, beta, row, row >= 0, REAL)
    sources = records + (row * count + part) * RECORD
    record = merge_records(sources, part < count, size, MEANS, SURVEY, SECOND, DEBIAS)
    store_record(merged + program * RECORD, record, row >= 0)


def merge_sizes(count: int) -> dict[str, int]:
    return {"COUNT": 64, "num_warps": 1} if count <= 64 else {"COUNT": MOST_MERGED, "num_warps": 8}


def merge(
    blocks: Blocks, records: Tensor, betas: Tensor | None, beta: float, leave: int = 1, **constants: Any
) -> Tensor:
    """Merge each map's records until at most `leave` are left."""
    while (count := records.shape[1]) > leave:
        merged = records.new_empty((blocks.maps, ceil_div(count, MOST_MERGED), RECORD.value))
        arguments = records, merged, count, None if betas is None else betas.contiguous(), beta
        sizes = merge_sizes(count)
        launch(
            _merge,
            blocks.maps * merged.shape[1],
            *arguments,
            REAL=real_type(blocks.logits),
            **sizes,
            **constants,
        )
        records = merged
    return records
