"""Random points on meshes, uniform by area.

The faces of each mesh are split into equal parts, and each part has a running sum of its own, so that no
mesh is affected by another. A sample finds its part among their totals, and then its face within the part.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from geomops.kernels.launch import block_range, ceil_div, exact_sqrt, launch

from .face_geometry import load_corner, plus, scaled_by, store_vector

_FACES_PER_STEP = 1024
_MOST_PARTS = 512
_SAMPLES_PER_PROGRAM = 256
# With more samples than this for each vertex, a float32 sum of their gradients would lose digits.
_CROWDED = 64


@triton.jit
def _face_range(face_starts: tl.tensor, mesh: tl.tensor, face_count: tl.tensor) -> tl.tuple:
    first = tl.minimum(tl.maximum(tl.load(face_starts + mesh), 0), face_count).to(tl.int64)
    return first, tl.minimum(tl.maximum(tl.load(face_starts + mesh + 1), first), face_count)


@triton.jit
def _part_range(first: tl.tensor, end: tl.tensor, part: tl.tensor, parts: tl.tensor) -> tl.tuple:
    size = (end - first + parts - 1) // parts
    return tl.minimum(first + part * size, end), tl.minimum(first + (part + 1) * size, end)


@triton.jit(do_not_specialize=["face_count", "meshes", "parts"])
def _running_sums(
    areas: tl.tensor,
    face_starts: tl.tensor,
    sums: tl.tensor,
    face_count: tl.tensor,
    meshes: tl.tensor,
    parts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    first, end = _face_range(face_starts, program // parts % meshes, face_count)
    at, end = _part_range(first, end, program % parts, parts)
    row = (program // parts // meshes).to(tl.int64) * face_count
    before = tl.zeros((), tl.float64)
    while at < end:
        face = at + tl.arange(0, BLOCK)
        area = tl.abs(tl.load(areas + row + face, mask=face < end, other=0)).to(tl.float64)
        tl.store(sums + row + face, before + tl.cumsum(area, 0), mask=face < end)
        before += tl.sum(area)
        at += BLOCK


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    """Numbers that are not negative have the order of their bits, which most GPUs compare much faster."""
    return x.to(tl.int64, bitcast=True)


@triton.jit(do_not_specialize=["vertex_count", "face_count", "meshes", "parts", "count", "blocks"])
def _samples(
    vertices: tl.tensor,
    sums: tl.tensor,
    quantiles: tl.tensor,
    offsets: tl.tensor,
    faces: tl.tensor,
    face_starts: tl.tensor,
    points: tl.tensor,
    chosen: tl.tensor,
    barycentric: tl.tensor,
    vertex_count: tl.tensor,
    face_count: tl.tensor,
    meshes: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    blocks: tl.tensor,
    PART_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    surface = (tl.program_id(0) // blocks).to(tl.int64)  # One mesh in one batch item.
    own = block_range(tl.program_id(0) % blocks, BLOCK)
    sample, live = surface * count + own, own < count
    quantile = tl.load(quantiles + sample, mask=live, other=0)
    root = exact_sqrt(tl.load(offsets + 2 * sample, mask=live, other=0))
    turn = tl.load(offsets + 2 * sample + 1, mask=live, other=0)
    sums += surface // meshes * face_count
    first, end = _face_range(face_starts, surface % meshes, face_count)

    part_first, part_end = _part_range(first, end, tl.arange(0, 1 << PART_BITS), parts)
    part_areas = tl.load(sums + part_end - 1, mask=part_first < part_end, other=0)
    running, total = tl.cumsum(part_areas, 0), tl.sum(part_areas)
    # Stopping just short of the total keeps rounding from choosing an empty face at the end.
    target = tl.minimum(tl.maximum(quantile, 0), 1 - tl.full((), 2.0**-44, tl.float64)) * total
    part, before = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float64)
    for bit in tl.static_range(PART_BITS - 1, -1, -1):
        through = tl.gather(running, part + ((1 << bit) - 1), 0)
        passed = _bits(through) <= _bits(target)
        part, before = tl.where(passed, part + (1 << bit), part), tl.where(passed, through, before)

    face, part_end = _part_range(first, end, part, parts)
    remaining, left = _bits(target - before), (end - first + parts - 1) // parts
    while left > 1:
        probe = face + left // 2
        through = tl.load(sums + probe - 1, mask=probe < part_end, other=float("inf"))
        face = tl.where((probe < part_end) & (_bits(through) <= remaining), probe, face)
        left -= left // 2

    usable = (total > 0) & (total < float("inf"))
    face = tl.minimum(tl.where(usable, face, first), tl.maximum(end - 1, 0))
    root = tl.where(usable, root, float("nan"))
    weights = 1 - root, root * (1 - turn), root * turn
    vertices += surface // meshes * vertex_count * 3
    point = scaled_by(load_corner(vertices, vertex_count, faces + 3 * face, live), weights[0])
    for k in tl.static_range(1, 3):
        point = plus(point, load_corner(vertices, vertex_count, faces + 3 * face + k, live), weights[k])
    store_vector(points + 3 * sample, point, live)
    store_vector(barycentric + 3 * sample, weights, live)
    tl.store(chosen + sample, face, mask=live)


@triton.jit(do_not_specialize=["vertex_count", "face_count", "meshes", "count", "blocks"])
def _scatter_gradients(
    upstream: tl.tensor,
    faces: tl.tensor,
    face_starts: tl.tensor,
    chosen: tl.tensor,
    barycentric: tl.tensor,
    out: tl.tensor,
    places: tl.tensor,
    vertex_count: tl.tensor,
    face_count: tl.tensor,
    meshes: tl.tensor,
    count: tl.tensor,
    blocks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Adds each sample's gradient to its corners. With `places`, it lists the terms and their rows instead."""
    surface = (tl.program_id(0) // blocks).to(tl.int64)
    own = block_range(tl.program_id(0) % blocks, BLOCK)[:, None]
    # Neighbouring threads take the coordinates of one corner, so that their atomics share a cache line.
    sample, axis = surface * count + own, tl.arange(0, 4)[None, :]
    live = (own < count) & (axis < 3)
    first, end = _face_range(face_starts, surface % meshes, face_count)
    face = tl.load(chosen + sample, mask=own < count, other=-1)
    gradient = tl.load(upstream + 3 * sample + axis, mask=live, other=0)
    for k in tl.static_range(3):
        corner = tl.load(faces + 3 * face + k, mask=(face >= first) & (face < end), other=-1)
        valid = (corner >= 0) & (corner < vertex_count)
        row = surface // meshes * vertex_count + tl.where(valid, corner, 0)
        term = gradient * tl.load(barycentric + 3 * sample + k, mask=own < count, other=0)
        if places is None:
            tl.atomic_add(
                out + 3 * row + axis, term.to(out.dtype.element_ty), mask=live & valid, sem="relaxed"
            )
        else:
            tl.store(out + 9 * sample + 3 * k + axis, tl.where(valid, term, 0), mask=live)
            tl.store(places + 3 * sample + k, row, mask=own < count)


def sample_surface(
    vertices: Tensor,
    areas: Tensor,
    quantiles: Tensor,
    offsets: Tensor,
    faces: Tensor,
    face_starts: Tensor,
    points: Tensor,
    chosen: Tensor,
    barycentric: Tensor,
) -> None:
    meshes, face_count = face_starts.shape[0] - 1, faces.shape[0]
    surfaces, count = math.prod(vertices.shape[:-2]) * meshes, quantiles.shape[-1] // meshes
    parts = min(ceil_div(face_count, meshes * _FACES_PER_STEP), _MOST_PARTS)
    sums, blocks = quantiles.new_empty(areas.shape), ceil_div(count, _SAMPLES_PER_PROGRAM)
    sizes = face_count, meshes, parts
    launch(_running_sums, surfaces * parts, areas, face_starts, sums, *sizes, BLOCK=_FACES_PER_STEP)
    launch(
        _samples,
        surfaces * blocks,
        *(vertices, sums, quantiles, offsets, faces, face_starts, points, chosen, barycentric),
        *(vertices.shape[-2], *sizes, count, blocks),
        PART_BITS=5 if parts <= 32 else _MOST_PARTS.bit_length() - 1,
        BLOCK=_SAMPLES_PER_PROGRAM,
        num_warps=8,
    )


def sample_surface_backward(
    upstream: Tensor, faces: Tensor, face_starts: Tensor, chosen: Tensor, barycentric: Tensor, out: Tensor
) -> None:
    meshes, vertex_count = face_starts.shape[0] - 1, out.shape[-2]
    surfaces, count = math.prod(out.shape[:-2]) * meshes, chosen.shape[-1] // meshes
    crowded = chosen.shape[-1] > _CROWDED * vertex_count and out.dtype != torch.float64
    sums = torch.zeros_like(out, dtype=torch.float64) if crowded else out.zero_()
    terms, places = sums, None
    if torch.are_deterministic_algorithms_enabled():
        terms, places = sums.new_empty((3 * chosen.numel(), 3)), chosen.new_empty(3 * chosen.numel())
    block = _SAMPLES_PER_PROGRAM // 4
    blocks = ceil_div(count, block)
    launch(
        _scatter_gradients,
        surfaces * blocks,
        *(upstream, faces, face_starts, chosen, barycentric, terms, places),
        *(vertex_count, faces.shape[0], meshes, count, blocks),
        BLOCK=block,
        num_warps=8,
    )
    if places is not None:
        sums.view(-1, 3).index_add_(0, places, terms)
    if crowded:
        out.copy_(sums)
