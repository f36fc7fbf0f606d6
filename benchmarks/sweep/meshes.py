import functools

import torch
from torch.nn.functional import normalize

import geomops
from benchmarks.works.laplacians import as_csr, eager_vertex_normals, over_columns, product_with

from .pair import Pair, row


def meshes(scale):
    mesh = scale.mesh(large=130_000)
    return geomops.Topology(mesh.faces), scale.batch_of(mesh, 1, 7, 16)


def product_in(matrix, dtype):
    """torch has no 16-bit sparse product on CPU, so that one goes through float32."""
    wide = torch.promote_types(dtype, torch.float32)
    multiply = over_columns(product_with(matrix.to(wide).to_sparse_coo().coalesce(), as_csr))
    return multiply if dtype == wide else lambda x: multiply(x.to(wide)).to(dtype)


def uniform_product(topology, dtype):
    return product_in(geomops.LaplacianMatrix(topology).to_sparse_csr(torch.float64), dtype)


def corners(vertices, faces):
    return [vertices.index_select(1, corner) for corner in faces]


def area_vectors(vertices, faces):
    a, b, c = corners(vertices, faces)
    return torch.linalg.cross(b - a, c - a)


def on_topology(name, plain, **options):
    """plain(topology, faces as (3, F), dtype) gives the peer."""

    @row(", ".join([name, *map(str, options.values())]))
    def _(scale):
        topology, vertices = meshes(scale)
        ours = functools.partial(getattr(geomops, name), topology=topology, **options)
        peer = plain(topology, topology.faces.T.contiguous(), scale.dtype)
        # Peers that subtract nearly equal vectors lose digits.
        return Pair(ours, peer, [vertices], tolerance=2e-2, compiles=name not in SPARSE_PEERS or "ours")


SPARSE_PEERS = "laplacian", "laplacian_loss", "laplacian_smooth", "taubin_smooth"


def mean_residual(topology, faces, dtype):
    multiply = uniform_product(topology, dtype)
    return lambda v: multiply(v).norm(dim=-1).mean()


def smoothing(steps):
    def plain(topology, faces, dtype):
        multiply = uniform_product(topology, dtype)
        return lambda v: functools.reduce(lambda v, step: v.sub(multiply(v), alpha=step), steps, v)

    return plain


def vertex_areas(topology, faces, dtype):
    def plain(v):
        thirds = area_vectors(v, faces).norm(dim=-1) / 6
        return v.new_zeros(v.shape[:2]).index_add(1, faces.flatten(), thirds.repeat(1, 3))

    return plain


def edge_lengths(topology, faces, dtype):
    first, second = topology.edges.T.contiguous()
    return lambda v: (v.index_select(1, first) - v.index_select(1, second)).norm(dim=-1).square().mean()


def face_pairs(faces, vertex_count):
    """Of (3, F) faces, those that share an edge."""
    start, end = faces.flatten(), faces.roll(1, 0).flatten()
    edges, order = (start.minimum(end) * vertex_count + start.maximum(end)).sort()
    paired = (edges[1:] == edges[:-1]).nonzero()[:, 0]
    return order[paired] % faces.shape[1], order[paired + 1] % faces.shape[1]


def normal_consistency(topology, faces, dtype):
    first, second = face_pairs(faces, topology.num_vertices)

    def plain(v):
        normals = normalize(area_vectors(v, faces), dim=-1, eps=1e-30)
        return 1 - (normals.index_select(1, first) * normals.index_select(1, second)).sum(-1).mean()

    return plain


on_topology("laplacian", lambda topology, faces, dtype: uniform_product(topology, dtype))
on_topology("laplacian_loss", mean_residual)
on_topology("laplacian_smooth", smoothing([0.5]))
on_topology("taubin_smooth", smoothing([0.5, -0.53] * 10))
on_topology(
    "face_normals", lambda _, faces, __: lambda v: normalize(area_vectors(v, faces), dim=-1, eps=1e-30)
)
on_topology("face_areas", lambda _, faces, __: lambda v: area_vectors(v, faces).norm(dim=-1) / 2)
on_topology("vertex_normals", lambda _, faces, __: functools.partial(eager_vertex_normals, faces))
on_topology("vertex_areas", vertex_areas)
on_topology("edge_length_loss", edge_lengths)
on_topology("normal_consistency_loss", normal_consistency)


@row("laplacian, one mesh")
def _(scale):
    topology, vertices = meshes(scale)
    plain = uniform_product(topology, scale.dtype)
    return Pair(
        lambda x: geomops.laplacian(x, topology), plain, [torch.randn(vertices.shape[1:])], compiles="ours"
    )


@row("laplacian, cotangent")
def _(scale):
    topology, vertices = meshes(scale)
    faces = topology.faces.T.contiguous()

    def plain(v):
        a, b, c = corners(v, faces)
        sides, total = (c - b, a - c, b - a), torch.zeros_like(v)
        size = torch.linalg.cross(sides[1], sides[2]).norm(dim=-1, keepdim=True)
        pulls = [
            sides[k] * (sides[k - 1] * sides[k - 2]).sum(-1, keepdim=True) / (2 * size) for k in range(3)
        ]
        for k in range(3):
            total = total.index_add(1, faces[k], pulls[k - 1] - pulls[k - 2])
        return total

    def ours(v):
        return geomops.laplacian(v, topology, weights="cotangent", normalize=None, vertices=v)

    return Pair(ours, plain, [vertices], tolerance=2e-2)


@row("LaplacianMatrix, 11 channels")
def _(scale):
    topology, vertices = meshes(scale)
    matrix = geomops.LaplacianMatrix(topology, weights="cotangent", vertices=vertices[0].to(scale.dtype))
    plain = product_in(matrix.to_sparse_csr(), scale.dtype)
    return Pair(matrix, plain, [torch.randn(*vertices.shape[:2], 11)], compiles="ours")


@row("sample_surface")
def _(scale):
    (topology, vertices), count = meshes(scale), scale.pick(10, 3001, 100_000)
    faces = topology.faces.T.contiguous()

    def plain(v):
        chosen = area_vectors(v.detach(), faces).norm(dim=-1).multinomial(count, replacement=True)
        root, turn = torch.rand(2, len(v), count, 1, dtype=v.dtype)
        a, b, c = (v.gather(1, corner[chosen].unsqueeze(-1).expand(-1, -1, 3)) for corner in faces)
        root = root.sqrt()
        return a * (1 - root) + b * (root * (1 - turn)) + c * (root * turn)

    def error(theirs, ours):
        """The samples differ, so only their means are compared, in standard errors."""
        theirs, ours = theirs.detach(), ours.detach()
        return float((theirs.mean(1) - ours.mean(1)).abs().max() / ours.std(1).max()) * ours.shape[1] ** 0.5

    def ours(v):
        return geomops.sample_surface(v, topology, count).points

    return Pair(ours, plain, [vertices], error=error, tolerance=8)


def pooling(scale, channels):
    """Each of V rows mixes three of V / 4, as an up-sampling does."""
    count = scale.pick(12, 4321, 50_000)
    columns = (torch.arange(count)[:, None] // 4 + torch.tensor([0, 1, 7])) % (count // 4 + 8)
    indices = torch.stack([torch.arange(count).repeat_interleave(3), columns.flatten()])
    matrix = torch.sparse_coo_tensor(indices, torch.rand(3 * count), check_invariants=True).coalesce()
    x = torch.randn(scale.pick(1, 7, 32), matrix.shape[1], channels)
    return matrix, product_in(matrix, scale.dtype), [x]


@row("sparse_product, 3 channels")
def _(scale):
    matrix, *rest = pooling(scale, 3)
    prepared = geomops.SparseMatrix(matrix)
    return Pair(lambda x: geomops.sparse_product(x, prepared), *rest, compiles="ours")


@row("MeshPool, 21 channels")
def _(scale):
    matrix, *rest = pooling(scale, 21)
    return Pair(geomops.nn.MeshPool(matrix), *rest, compiles="ours")
