"""Per-face cotangents, normals and areas. csrc/surface/face_geometry/cpu.cpp explains the steps."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from geomops.common.surface import QUANTITIES
from geomops.kernels.launch import block_range, ceil_div, exact_sqrt, launch
from geomops.kernels.sparse.rows import next_long_row, row_range
from geomops.kernels.sparse.sparse_product import sum_rows

_BLOCK = 128  # The faces or vertices of one program.


@triton.jit
def load_vector(address: tl.tensor, mask: tl.tensor) -> tl.tuple:
    nan = float("nan")
    return tl.load(address, mask, nan), tl.load(address + 1, mask, nan), tl.load(address + 2, mask, nan)


@triton.jit
def store_vector(address: tl.tensor, a: tl.tuple, mask: tl.tensor) -> None:
    for axis in tl.static_range(3):
        tl.store(address + axis, a[axis], mask=mask)


@triton.jit
def scaled_by(a: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return a[0] * factor, a[1] * factor, a[2] * factor


@triton.jit
def plus(a: tl.tuple, b: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return a[0] + b[0] * factor, a[1] + b[1] * factor, a[2] + b[2] * factor


@triton.jit
def _dot(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@triton.jit
def _cross(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@triton.jit
def _select(mask: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return tl.where(mask, a[0], b[0]), tl.where(mask, a[1], b[1]), tl.where(mask, a[2], b[2])


@triton.jit
def _max_abs(a: tl.tuple) -> tl.tensor:
    return tl.maximum(tl.abs(a[0]), tl.maximum(tl.abs(a[1]), tl.abs(a[2])))


@triton.jit
def load_corner(
    vertices: tl.tensor, vertex_count: tl.tensor, address: tl.tensor, live: tl.tensor
) -> tl.tuple:
    index = tl.load(address, mask=live, other=0).to(tl.int64)
    return load_vector(vertices + 3 * index, live & (index >= 0) & (index < vertex_count))


@triton.jit
def _cross_of_shorter(side: tl.tuple, length: tl.tuple) -> tl.tuple:
    """The two shorter sides give a needle's area without cancellation."""
    longest = _max_abs(length)
    first, second = length[0] == longest, length[1] == longest
    return _cross(
        _select(first, side[1], _select(second, side[2], side[0])),
        _select(first, side[2], _select(second, side[0], side[1])),
    )


@triton.jit
def _faces(
    vertices: tl.tensor,
    faces: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    vertex_count: tl.tensor,
    face_count: tl.tensor,
    total: tl.tensor,
    QUANTITY: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Without `upstream`, the quantity; with it, the gradient by each corner."""
    index = block_range(tl.program_id(0), BLOCK)
    live = index < total
    vertices += index // face_count * vertex_count * 3
    faces += index % face_count * 3
    a = load_corner(vertices, vertex_count, faces, live)
    b = load_corner(vertices, vertex_count, faces + 1, live)
    c = load_corner(vertices, vertex_count, faces + 2, live)
    size = tl.maximum(_max_abs(plus(c, b, -1)), _max_abs(plus(a, c, -1)))
    inverse_size = tl.where(size == 0, 0, 1 / size)
    side = (
        scaled_by(plus(c, b, -1), inverse_size),
        scaled_by(plus(a, c, -1), inverse_size),
        scaled_by(plus(b, a, -1), inverse_size),
    )
    square = _dot(side[0], side[0]), _dot(side[1], side[1]), _dot(side[2], side[2])
    longest, cross = _max_abs(square), _cross_of_shorter(side, square)
    doubled_area = exact_sqrt(_dot(cross, cross)) + 0 * (square[0] + square[1])
    doubled_area = tl.where(doubled_area <= 4 * EPSILON * longest, 0, doubled_area)
    inverse_area = tl.where(doubled_area == 0, 0, 1 / doubled_area)
    normal = scaled_by(cross, inverse_area)
    halves = scaled_by(
        (_dot(side[1], side[2]), _dot(side[2], side[0]), _dot(side[0], side[1])), -0.5 * inverse_area
    )

    if upstream is None:
        if QUANTITY == "area":
            tl.store(out + index, doubled_area * size * size / 2, mask=live)
        elif QUANTITY == "normal":
            store_vector(out + 3 * index, normal, live)
        else:
            store_vector(out + 3 * index, halves, live)
    else:
        if QUANTITY == "area":
            by_cross = scaled_by(normal, tl.load(upstream + index, mask=live, other=0) * size / 2)
        else:
            g = scaled_by(load_vector(upstream + 3 * index, live), inverse_size * inverse_area)
            if QUANTITY == "normal":
                by_cross = plus(g, normal, -_dot(normal, g))
            else:
                by_cross = scaled_by(normal, -_dot(g, halves))
        for k in tl.static_range(3):
            gradient = _cross(by_cross, side[k])
            if QUANTITY == "half_cotangents":
                gradient = plus(gradient, side[k], (g[(k + 1) % 3] - g[(k + 2) % 3]) / 2)
                gradient = plus(gradient, plus(side[(k + 1) % 3], side[(k + 2) % 3], -1), g[k] / 2)
            store_vector(out + 9 * index + 3 * k, gradient, live)


@triton.jit
def _unit(vector: tl.tuple) -> tl.tuple:
    """The direction, and one over the length. Both are zero for a zero vector."""
    size = _max_abs(vector)
    shrink = tl.where(size == 0, 0, 1 / size)
    scaled = scaled_by(vector, shrink)
    inverse = tl.where(size == 0, 0, 1 / exact_sqrt(_dot(scaled, scaled)))
    return scaled_by(scaled, inverse), inverse * shrink


@triton.jit(do_not_specialize=["count"])
def _unit_gradients(
    vectors: tl.tensor, upstream: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = block_range(tl.program_id(0), BLOCK)
    unit, inverse = _unit(load_vector(vectors + 3 * index, index < count))
    g = load_vector(upstream + 3 * index, index < count)
    store_vector(out + 3 * index, scaled_by(plus(g, unit, -_dot(unit, g)), inverse), index < count)


@triton.jit
def _sum_corners(
    vertices: tl.tensor,
    by_sums: tl.tensor,
    mesh: tl.tuple,
    vertex: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """Over every STRIDE-th corner of a vertex: the sum of the faces' cross products, and then of the products
    of their shorter sides. With `by_sums`, the gradient of the first."""
    faces, corner_columns, vertex_count, face_count = mesh
    own = load_vector((vertices if by_sums is None else by_sums) + 3 * vertex.to(tl.int64), length > 0)
    noise = tl.zeros_like(own[0])
    total = noise, noise, noise
    for step in range(0, tl.max(length), STRIDE):
        corner = tl.load(corner_columns + first + step, mask=step < length, other=-1)
        valid = (corner >= 0) & (corner // 3 < face_count)
        ahead = faces + corner + tl.where(corner % 3 == 2, -2, 1)
        behind = faces + corner + tl.where(corner % 3 == 0, 2, -1)
        b = load_corner(vertices, vertex_count, ahead, valid)
        c = load_corner(vertices, vertex_count, behind, valid)
        if by_sums is None:
            side = plus(c, b, -1), plus(own, c, -1), plus(b, own, -1)
            square = _dot(side[0], side[0]), _dot(side[1], side[1]), _dot(side[2], side[2])
            term, size = (
                _cross_of_shorter(side, square),
                (_max_abs(side[0]), _max_abs(side[1]), _max_abs(side[2])),
            )
            least = tl.minimum(size[0] * size[1], size[2] * tl.minimum(size[0], size[1]))
            noise += tl.where(step < length, least, 0)
        else:
            by_cross = plus(own, load_corner(by_sums, vertex_count, ahead, valid), 1)
            by_cross = plus(by_cross, load_corner(by_sums, vertex_count, behind, valid), 1)
            term = _cross(by_cross, plus(c, b, -1))
        total = _select(step < length, plus(total, term, 1), total)
    return total, noise


@triton.jit(do_not_specialize=["vertex_count", "face_count", "entries"])
def _around_vertices(
    vertices: tl.tensor,
    faces: tl.tensor,
    corner_starts: tl.tensor,
    corner_columns: tl.tensor,
    by_sums: tl.tensor,
    normals: tl.tensor,
    out: tl.tensor,
    vertex_count: tl.tensor,
    face_count: tl.tensor,
    entries: tl.tensor,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The normals, and in `out` their sums before scaling. With `by_sums`, the gradient by the vertices."""
    blocks, lane = tl.cdiv(vertex_count, BLOCK), tl.arange(0, BLOCK)
    vertex = tl.program_id(0) % blocks * BLOCK + lane
    base = (tl.program_id(0) // blocks).to(tl.int64) * vertex_count * 3
    vertices += base
    if by_sums is not None:
        by_sums += base
    mesh = faces, corner_columns, vertex_count, face_count
    first, length, broken = row_range(corner_starts, vertex, vertex_count, entries)
    sums, noise = _sum_corners(vertices, by_sums, mesh, vertex, first, tl.where(length > BLOCK, 0, length), 1)
    hub = next_long_row(length, vertex, vertex_count, -1, BLOCK)
    while hub < vertex_count:
        start, count, _ = row_range(corner_starts, hub, vertex_count, entries)
        parts, noises = _sum_corners(
            vertices, by_sums, mesh, hub + 0 * lane, start + lane, count - lane, BLOCK
        )
        sums = _select(vertex == hub, (tl.sum(parts[0]), tl.sum(parts[1]), tl.sum(parts[2])), sums)
        noise = tl.where(vertex == hub, tl.sum(noises), noise)
        hub = next_long_row(length, vertex, vertex_count, hub, BLOCK)
    place, sums = base + 3 * vertex.to(tl.int64), scaled_by(sums, tl.where(broken, float("nan"), 1.0))
    if normals is not None:
        sums = scaled_by(sums, tl.where(_max_abs(sums) <= 8 * EPSILON * noise, 0, 1))
        store_vector(normals + place, _unit(sums)[0], vertex < vertex_count)
    store_vector(out + place, sums, vertex < vertex_count)


def _run_vertices(
    mesh: tuple[Tensor, ...], by_sums: Tensor | None, normals: Tensor | None, out: Tensor
) -> None:
    vertices, faces, _, corner_columns = mesh
    sizes = vertices.shape[-2], faces.shape[0], corner_columns.shape[0]
    programs = ceil_div(sizes[0], _BLOCK) * math.prod(vertices.shape[:-2])
    epsilon = torch.finfo(out.dtype).eps
    launch(_around_vertices, programs, *mesh, by_sums, normals, out, *sizes, EPSILON=epsilon, BLOCK=_BLOCK)


def vertex_normals(
    vertices: Tensor,
    faces: Tensor,
    corner_starts: Tensor,
    corner_columns: Tensor,
    normals: Tensor,
    sums: Tensor,
) -> None:
    _run_vertices((vertices, faces, corner_starts, corner_columns), None, normals, sums)


def vertex_normals_backward(
    vertices: Tensor,
    faces: Tensor,
    corner_starts: Tensor,
    corner_columns: Tensor,
    sums: Tensor,
    upstream: Tensor,
    by_sums: Tensor,
    out: Tensor,
) -> None:
    count = sums.numel() // 3
    launch(
        _unit_gradients,
        ceil_div(count, _BLOCK),
        sums,
        upstream,
        by_sums,
        count,
        BLOCK=_BLOCK,
    )
    _run_vertices((vertices, faces, corner_starts, corner_columns), by_sums, None, out)


def _run_faces(vertices: Tensor, faces: Tensor, quantity: int, upstream: Tensor | None, out: Tensor) -> None:
    total = math.prod(vertices.shape[:-2]) * len(faces)
    arguments = vertices.contiguous(), faces, upstream, out, vertices.shape[-2], len(faces), total
    constants = {
        "QUANTITY": QUANTITIES[quantity],
        "EPSILON": torch.finfo(vertices.dtype).eps,
        "BLOCK": _BLOCK,
    }
    launch(_faces, ceil_div(total, _BLOCK), *arguments, **constants)


def face_geometry(vertices: Tensor, faces: Tensor, quantity: int, out: Tensor) -> None:
    _run_faces(vertices, faces, quantity, None, out)


def face_geometry_backward(
    vertices: Tensor,
    faces: Tensor,
    quantity: int,
    upstream: Tensor,
    corner_starts: Tensor,
    corner_columns: Tensor,
    out: Tensor,
) -> None:
    by_corner = vertices.new_empty((*vertices.shape[:-2], faces.numel(), 3))
    _run_faces(vertices, faces, quantity, upstream, by_corner)
    sum_rows(by_corner, corner_starts, corner_columns, out)
