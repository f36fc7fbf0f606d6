"""Spiral convolution as an implicit GEMM, and its depthwise form. Rows count through the whole batch."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import block_range, ceil_div, launch, one_minus_exp, power_of_two, real_type

RELU, ELU, LEAKY_RELU = map(tl.constexpr, (1, 2, 3))
LEAK = tl.constexpr(0.01)
_PROGRAMS_WANTED = 1024  # Enough to fill the largest cards several times.


@triton.jit
def _gather(
    x: tl.tensor,
    base: tl.tensor,
    index: tl.tensor,
    sources: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Rows `index` of the items that start at row `base`; zeros for an index out of range."""
    mask = ((index >= 0) & (index < sources))[:, None] & (channel < CHANNELS)[None, :]
    return tl.load(x + (base + index)[:, None] * CHANNELS + channel[None, :], mask=mask, other=0)


@triton.jit
def _convolve(
    x: tl.tensor,
    lists: tl.tensor,
    starts: tl.tensor,
    entries: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    total_rows: tl.tensor,
    rows: tl.tensor,
    sources: tl.tensor,
    SLOTS: tl.constexpr,
    GATHERED: tl.constexpr,
    RESULT: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPTHWISE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """The forward, where `lists` are the spirals; or, given `starts`, the input gradient over their inverse."""
    COLUMN_BLOCKS: tl.constexpr = (RESULT + WIDTH - 1) // WIDTH
    DEPTH_BLOCKS: tl.constexpr = 1 if DEPTHWISE else (GATHERED + DEPTH - 1) // DEPTH
    row = block_range(tl.program_id(0) // COLUMN_BLOCKS, ROWS)
    column = block_range(tl.program_id(0) % COLUMN_BLOCKS, WIDTH)
    live, vertex, base = row < total_rows, row % rows, row // rows * sources
    total = tl.zeros((ROWS, WIDTH), REAL)
    broken = tl.zeros((ROWS,), tl.int1)
    for step in range(SLOTS * DEPTH_BLOCKS):
        slot = step // DEPTH_BLOCKS
        channel = column if DEPTHWISE else step % DEPTH_BLOCKS * DEPTH + tl.arange(0, DEPTH)
        if starts is None:
            index = tl.load(lists + vertex * SLOTS + slot, mask=live, other=-1)
            broken |= (index < -1) | (index >= sources)
            gathered = _gather(x, base, index, sources, channel, GATHERED)
            place = column[None, :] * (SLOTS * GATHERED) + (slot * GATHERED + channel)[:, None]
        else:
            first = tl.load(starts + slot * rows + vertex, mask=live, other=0)
            end = tl.load(starts + slot * rows + vertex + 1, mask=live, other=0)
            count = tl.where((first >= 0) & (first <= end) & (end <= entries), end - first, 0)
            summed = tl.zeros((ROWS, WIDTH if DEPTHWISE else DEPTH), REAL)
            for i in range(tl.max(count)):
                reader = tl.load(lists + first + i, mask=i < count, other=-1)
                summed += _gather(x, base, reader, sources, channel, GATHERED).to(REAL)
            gathered = summed.to(x.dtype.element_ty)
            place = channel.to(tl.int64)[:, None] * (SLOTS * RESULT) + (slot * RESULT + column)[None, :]
        if DEPTHWISE:
            factor = tl.load(weight + column * SLOTS + slot, mask=column < RESULT, other=0)
            total += gathered.to(REAL) * factor.to(REAL)[None, :]
        else:
            block = tl.load(
                weight + place, mask=(channel < GATHERED)[:, None] & (column < RESULT)[None, :], other=0
            )
            total = tl.dot(gathered, block, total, input_precision=PRECISION, out_dtype=REAL)
    if bias is not None:
        total += tl.load(bias + column, mask=column < RESULT, other=0).to(REAL)[None, :]
    if ACTIVATION == RELU:
        total = tl.where(total < 0, 0, total)
    elif ACTIVATION == ELU:
        total = tl.where(total < 0, -one_minus_exp(-total), total)
    elif ACTIVATION == LEAKY_RELU:
        total = tl.where(total < 0, total * tl.full((), LEAK, REAL), total)
    total = tl.where(broken[:, None], float("nan"), total)
    tl.store(
        out + row[:, None] * RESULT + column[None, :], total, mask=live[:, None] & (column < RESULT)[None, :]
    )


@triton.jit
def _weight_gradient(
    x: tl.tensor,
    spirals: tl.tensor,
    upstream: tl.tensor,
    parts: tl.tensor,
    splits: tl.tensor,
    total_rows: tl.tensor,
    rows: tl.tensor,
    sources: tl.tensor,
    SLOTS: tl.constexpr,
    GATHERED: tl.constexpr,
    RESULT: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPTHWISE: tl.constexpr,
) -> None:
    """One split of the rows' share of one block of the gradient. The splits are summed afterwards, in order."""
    COLUMN_BLOCKS: tl.constexpr = (RESULT + WIDTH - 1) // WIDTH
    DEPTH_BLOCKS: tl.constexpr = 1 if DEPTHWISE else (GATHERED + DEPTH - 1) // DEPTH
    program = tl.program_id(0)
    column = block_range(program % COLUMN_BLOCKS, WIDTH)
    channel = column if DEPTHWISE else block_range(program // COLUMN_BLOCKS % DEPTH_BLOCKS, DEPTH)
    slot = program // (COLUMN_BLOCKS * DEPTH_BLOCKS) % SLOTS
    split = (program // (COLUMN_BLOCKS * DEPTH_BLOCKS * SLOTS)).to(tl.int64)
    total = tl.zeros((ROWS if DEPTHWISE else DEPTH, WIDTH), REAL)
    for start in range(split * ROWS, total_rows, splits * ROWS):
        row = start + tl.arange(0, ROWS).to(tl.int64)
        index = tl.load(spirals + row % rows * SLOTS + slot, mask=row < total_rows, other=-1)
        gathered = _gather(x, row // rows * sources, index, sources, channel, GATHERED)
        gradient = _gather(upstream, 0, row, total_rows, column, RESULT)
        if DEPTHWISE:
            total += gathered.to(REAL) * gradient.to(REAL)
        else:
            total = tl.dot(tl.trans(gathered), gradient, total, input_precision=PRECISION, out_dtype=REAL)
    place = ((split * RESULT + column) * SLOTS + slot)[None, :]
    if DEPTHWISE:
        tl.store(parts + place, tl.sum(total, axis=0, keep_dims=True), mask=(column < RESULT)[None, :])
    else:
        mask = (channel < GATHERED)[:, None] & (column < RESULT)[None, :]
        tl.store(parts + place * GATHERED + channel[:, None], total, mask=mask)


def _constants(x: Tensor, slots: int, result: int, depthwise: bool) -> dict[str, Any]:
    tf32 = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    narrow_type = x.element_size() == 2
    return {
        "SLOTS": slots,
        "GATHERED": x.shape[-1],
        "RESULT": result,
        "ROWS": 64 if narrow_type or tf32 else 32,
        "DEPTH": power_of_two(x.shape[-1], 16, 64 if narrow_type else 16),
        "WIDTH": power_of_two(
            result, 16, 32 if x.dtype == torch.float64 else 128 if narrow_type and not depthwise else 64
        ),
        "REAL": real_type(x),
        "PRECISION": "tf32" if tf32 else "ieee",
        "DEPTHWISE": depthwise,
        "num_stages": 2,
        "maxnreg": 255,  # Without a limit of its own, ptxas picks a lower one and spills.
    }


def _launch_convolve(
    x: Tensor, lists: Tensor, starts: Any, weight: Tensor, bias: Any, out: Tensor, **constants: Any
) -> None:
    total = math.prod(out.shape[:-1])
    programs = ceil_div(total, constants["ROWS"]) * ceil_div(out.shape[-1], constants["WIDTH"])
    launch(
        _convolve,
        programs,
        x,
        lists,
        starts,
        lists.numel(),
        weight,
        bias,
        out,
        total,
        out.shape[-2],
        x.shape[-2],
        **constants,
    )


def spiral_conv(
    x: Tensor,
    spirals: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: int,
    depthwise: bool,
    out: Tensor,
) -> None:
    constants = _constants(x, spirals.shape[1], out.shape[-1], depthwise)
    _launch_convolve(x, spirals, None, weight, bias, out, ACTIVATION=activation, **constants)


def _undo_activation(upstream: Tensor, out: Tensor | None, activation: int) -> Tensor:
    if activation == ELU.value:
        return torch.ops.aten.elu_backward(upstream, 1, 1, 1, True, out)
    if activation == RELU.value:
        return torch.ops.aten.threshold_backward(upstream, out, 0)
    return torch.ops.aten.leaky_relu_backward(upstream, out, LEAK.value, True) if activation else upstream


def spiral_conv_backward(
    x: Tensor,
    spirals: Tensor,
    starts: Tensor,
    readers: Tensor,
    owners: Tensor,
    weight: Tensor,
    activation: int,
    depthwise: bool,
    out: Tensor | None,
    upstream: Tensor,
    grad_x: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    gradient = _undo_activation(upstream, out, activation)
    total, (rows, slots), channels = math.prod(gradient.shape[:-1]), spirals.shape, gradient.shape[-1]
    if grad_bias is not None:
        torch.sum(gradient.view(total, channels), 0, out=grad_bias)
    if grad_x is not None:
        constants = _constants(gradient, slots, x.shape[-1], depthwise)
        _launch_convolve(gradient, readers, starts, weight, None, grad_x, ACTIVATION=0, **constants)
    if grad_weight is not None:
        constants = _constants(x, slots, channels, depthwise)
        blocks = (
            slots
            * ceil_div(channels, constants["WIDTH"])
            * (1 if depthwise else ceil_div(x.shape[-1], constants["DEPTH"]))
        )
        splits = min(ceil_div(total, 4 * constants["ROWS"]), ceil_div(_PROGRAMS_WANTED, blocks))
        parts = x.new_empty((splits, *weight.shape), dtype=torch.promote_types(x.dtype, torch.float32))
        launch(
            _weight_gradient,
            splits * blocks,
            x,
            spirals,
            gradient,
            parts,
            splits,
            total,
            rows,
            x.shape[-2],
            **constants,
        )
        grad_weight.copy_(parts.sum(0))
