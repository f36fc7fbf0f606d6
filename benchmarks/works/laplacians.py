import functools

import torch

import geomops
from benchmarks.setting import shape_name
from benchmarks.work import BOTH, FORWARD, OURS, Problem, Work, compiled, nbytes

# Batch, vertices, channels, and the targets of the forward and of both passes.
PRODUCTS = [(32, 3000, 3, 4, 6), (1, 160_000, 3, 2, 10), (16, 10_000, 64, 3, 8), (1, 468, 3, 1, 1.5)]
# Large enough to keep a GPU busy for longer than Python takes to launch.
LARGE_PRODUCTS = [(1024, 13_000, 3, 1, 1), (128, 13_000, 64, 1, 1)]
TORCH_PEERS = "torch CSR", "torch COO", "torch CSR, block-diagonal", "torch COO, block-diagonal"


def as_csr(matrix):
    """With 32-bit indices, which MKL and cuSPARSE take without converting."""
    matrix = matrix.to_sparse_csr()
    indices = matrix.crow_indices().int(), matrix.col_indices().int()
    return torch.sparse_csr_tensor(*indices, matrix.values(), matrix.shape, check_invariants=False)


def block_diagonal(matrix, batch):
    size = matrix.shape[0]
    indices = torch.cat([matrix.indices() + i * size for i in range(batch)], dim=1)
    return torch.sparse_coo_tensor(
        indices, matrix.values().repeat(batch), (batch * size,) * 2, check_invariants=False
    ).coalesce()


class WithTranspose(torch.autograd.Function):
    """Left to itself, torch.sparse transposes the matrix in every backward."""

    @staticmethod
    def forward(context, x, matrix, transpose):
        context.transpose = transpose
        return matrix @ x

    @staticmethod
    def backward(context, gradient):
        return context.transpose @ gradient.contiguous(), None, None


def product_with(coo, layout=lambda matrix: matrix):
    matrix, transpose = layout(coo), layout(coo.t().coalesce())
    return lambda x: WithTranspose.apply(x, matrix, transpose) if x.requires_grad else matrix @ x


def over_columns(product):
    def multiply(x):
        if x.dim() == 2:
            return product(x)
        return product(x.transpose(0, 1).flatten(1)).view(-1, *x.shape[::2]).transpose(0, 1)

    return multiply


def product_peers(topology, batch):
    """The matrix and its transpose are prebuilt. A batch becomes either more columns or a block-diagonal matrix."""
    coo = geomops.LaplacianMatrix(topology).to_sparse_csr().to_sparse_coo().coalesce()

    def over_blocks(product):
        return lambda x: product(x.flatten(0, 1)).view(x.shape)

    def scipy():
        from scipy.sparse import csr_array

        matrix = csr_array((coo.values().numpy(), coo.indices().int().numpy()), shape=coo.shape)
        if batch == 1:
            return lambda x: matrix @ x.numpy()
        return lambda x: (
            (matrix @ x.transpose(0, 1).flatten(1).numpy()).reshape(x.shape[1], batch, -1).swapaxes(0, 1)
        )

    return {
        "torch CSR": lambda: over_columns(product_with(coo, as_csr)),
        "torch COO": lambda: over_columns(product_with(coo)),
        "torch CSR, block-diagonal": lambda: over_blocks(product_with(block_diagonal(coo, batch), as_csr)),
        "torch COO, block-diagonal": lambda: over_blocks(product_with(block_diagonal(coo, batch))),
        "SciPy": scipy,
    }


def product(setting, batch, count, channels):
    mesh = setting.mesh_of(count)
    topology = geomops.Topology(mesh.faces.to(setting.device))
    x = setting.normal(batch, len(mesh.vertices), channels).squeeze(0)
    prepare = {OURS: lambda: lambda x: geomops.laplacian(x, topology), **product_peers(topology, batch)}
    return Problem([x], prepare, ((2 * nbytes(x) + nbytes(topology.neighbors.columns), 0),) * 2)


def rebuilt_cotangent_loss(faces):
    """The usual way: a packed sparse matrix from each step's vertices, with areas from the edge lengths."""

    def loss(vertices):
        batch, count = vertices.shape[:2]
        packed, points = (
            (faces + count * torch.arange(batch).to(faces)[:, None, None]).flatten(0, 1),
            vertices.flatten(0, 1),
        )
        with torch.no_grad():
            a, b, c = points[packed].unbind(1)
            squares = torch.stack(
                [(b - c).square().sum(1), (c - a).square().sum(1), (a - b).square().sum(1)], dim=1
            )
            cotangents = (squares.sum(1, keepdim=True) - 2 * squares) / torch.linalg.cross(b - a, c - a).norm(
                dim=1, keepdim=True
            )
            pairs = torch.stack([packed.roll(1, 1).flatten(), packed.roll(-1, 1).flatten()])
            pairs, weights = torch.cat([pairs, pairs.flip(0)], dim=1), cotangents.flatten().repeat(2)
            matrix = torch.sparse_coo_tensor(pairs, weights, (len(points),) * 2, check_invariants=False)
            degrees = weights.new_zeros(len(points)).index_add(0, pairs[0], weights)
        return (matrix @ points / degrees[:, None] - points).norm(dim=1).mean()

    return loss


def loss(setting, weights):
    mesh, batch = setting.mesh_of(13_000), setting.size(32, 2)
    topology = geomops.Topology(mesh.faces.to(setting.device))
    edge = (mesh.vertices[mesh.faces[:, 0]] - mesh.vertices[mesh.faces[:, 1]]).norm(dim=1).median()
    vertices = mesh.vertices.to(setting.device) + 0.1 * edge * setting.normal(batch, *mesh.vertices.shape)

    def mean_norm(prepare):
        multiply = prepare()
        return lambda v: multiply(v).norm(dim=-1).mean()

    prepare = {
        name: functools.partial(mean_norm, peer) for name, peer in product_peers(topology, batch).items()
    }
    prepare["torch COO, rebuilt"] = lambda: rebuilt_cotangent_loss(topology.faces)
    prepare[OURS] = lambda: lambda v: geomops.laplacian_loss(v, topology, weights=weights)
    # The peers subtract two nearly equal vectors, which costs their gradients digits.
    return Problem([vertices], prepare, ((nbytes(vertices), 0), (2 * nbytes(vertices), 0)), tolerance=1e-2)


def eager_crosses(corners, vertices):
    a, b, c = (vertices.index_select(1, corner) for corner in corners)
    return torch.linalg.cross(b - a, c - a)


def eager_face_areas(corners, vertices):
    return eager_crosses(corners, vertices).norm(dim=-1) / 2


def eager_face_normals(corners, vertices):
    cross = eager_crosses(corners, vertices)
    return cross / cross.norm(dim=-1, keepdim=True)


def eager_vertex_normals(corners, vertices):
    cross, total = eager_crosses(corners, vertices), torch.zeros_like(vertices)
    for corner in corners:
        total = total.index_add(1, corner, cross)
    return total / total.norm(dim=-1, keepdim=True)


GEOMETRY = {
    "vertex_normals": eager_vertex_normals,
    "face_normals": eager_face_normals,
    "face_areas": eager_face_areas,
}


def geometry(setting, op, batch, count):
    mesh = setting.mesh_of(count)
    topology = geomops.Topology(mesh.faces.to(setting.device))
    vertices = mesh.vertices.to(setting.device) * (1 + 0.01 * setting.normal(setting.size(batch, 2), 1, 3))
    eager = functools.partial(GEOMETRY[op], topology.faces.T.contiguous())
    prepare = {
        OURS: lambda: lambda v: getattr(geomops, op)(v, topology),
        "eager": lambda: eager,
        "compiled": lambda: compiled(eager),
    }
    moved = nbytes(vertices, topology.triangles, prepare[OURS]()(vertices))
    return Problem([vertices], prepare, ((moved, 0), (moved + nbytes(vertices), 0)), tolerance=1e-3)


def works(setting):
    products = PRODUCTS + (LARGE_PRODUCTS if setting.device == "cuda" else [])
    for batch, count, channels, forward, both in products[: setting.size(None, 2)]:
        yield Work(
            "laplacian",
            shape_name(batch, count, channels),
            TORCH_PEERS[: 4 if batch > 1 else 2] + (("SciPy",) if count > 1000 else ()),
            {FORWARD: forward, BOTH: both},
            functools.partial(product, setting, batch, count, channels),
            setting.mesh_near(count).name,
            forward_only=("SciPy",),
            cpu_only=("SciPy",),
            small=batch * count * channels < 2**24,
        )
    name = setting.mesh_near(13_000).name
    yield Work(
        "laplacian_loss",
        "uniform, 32 × 13,000",
        TORCH_PEERS,
        {BOTH: 10},
        lambda: loss(setting, "uniform"),
        name,
        small=True,
    )
    yield Work(
        "laplacian_loss",
        "cotangent, 32 × 13,000",
        ("torch COO, rebuilt",),
        {BOTH: 30},
        lambda: loss(setting, "cotangent"),
        name,
    )
    on_gpu = setting.device == "cuda"
    larger = [("vertex_normals", 1, 500_000), ("face_normals", 32, 13_000), ("face_areas", 32, 13_000)]
    for op, batch, count in [("vertex_normals", 32, 13_000), *(larger if on_gpu else [])]:
        yield Work(
            op,
            shape_name(batch, count),
            ("eager", "compiled") if on_gpu else ("eager",),
            {FORWARD: 2, BOTH: 2},
            functools.partial(geometry, setting, op, batch, count),
            setting.mesh_near(count).name,
            small=True,
        )
