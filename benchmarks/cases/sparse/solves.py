import torch

import geomops
from benchmarks.case import FORWARD, UNCOMPILED, Peer, Problem, case, library, nbytes

STRENGTH = 20
# The largest is made of copies, because cholespy takes minutes to factor one part of that size.
SYSTEMS = [(1, 49_999), (32, 49_999), (1, 468), (1, 500_000)]


def system_of(topology):
    """I + strength·L as sparse coordinates in float64, from the edges alone."""
    count, edges = topology.num_vertices, topology.edges.T
    places = torch.cat([edges, edges.flip(0), torch.arange(count, device=edges.device).expand(2, -1)], dim=1)
    degrees = edges.flatten().bincount(minlength=count).double()
    return places.int(), torch.cat([degrees.new_full((edges.numel(),), -STRENGTH), 1 + STRENGTH * degrees])


def cholespy_solver(count, places, entries):
    import cholespy

    solver = cholespy.CholeskySolverF(count, *places, entries, cholespy.MatrixType.COO)

    def solve(columns):
        x = torch.empty_like(columns)
        solver.solve(columns, x)
        return x

    return solve


def by_superlu(places, entries, dtype):
    from scipy import sparse

    system = sparse.csc_array((entries.to(dtype).numpy(), tuple(places.numpy())))
    factors = sparse.linalg.splu(system, permc_spec="MMD_AT_PLUS_A", options={"SymmetricMode": True})
    return lambda columns: torch.from_numpy(factors.solve(columns.numpy()))


@case(
    "LaplacianSolver",
    "{} × {} × 3",
    tiny=(1, 12),
    sizes=SYSTEMS,
    odd=(3, 4321),
    more=[(8, 49_999)],
    gpu=SYSTEMS,
    passes=(FORWARD,),
    variants=UNCOMPILED,
)
def solves(setting, batch, count):
    topology = geomops.Topology(setting.mesh_of(count).faces).to(setting.device)
    count, solver = topology.num_vertices, geomops.LaplacianSolver(topology, STRENGTH)
    b = torch.randn(batch, count, 3).bfloat16().float()

    def ready(solve, dtype):
        """A peer gets its own layout, (V, columns), ready made, and its result is only viewed as a batch."""
        columns = b.movedim(0, 1).reshape(count, -1).to(setting.device, dtype)
        return lambda _: solve(columns).unflatten(1, (batch, 3)).movedim(1, 0)

    peers = {
        "SciPy": library(
            lambda: ready(by_superlu(*system_of(topology), setting.wide), setting.wide),
            costly=count > 100_000,
        )
    }
    if setting.wide == torch.float32:
        peers["cholespy"] = Peer(lambda: ready(cholespy_solver(count, *system_of(topology)), torch.float32))
    factors = solver.factors.values.single
    return Problem([b], solver, peers, floor=[(2 * nbytes(b, factors), 4 * factors.numel() * 3 * batch)])


@case(
    "LaplacianSolver, built and solved once", "{} vertices", tiny=(12,), sizes=[(49_999,)], passes=(FORWARD,)
)
def building(setting, count):
    topology = geomops.Topology(setting.mesh_of(count).faces)
    system = system_of(topology)

    def cholespy():
        import cholespy  # noqa: F401

        return lambda b: cholespy_solver(len(b), *system)(b)

    return Problem(
        [torch.randn(topology.num_vertices, 3)],
        lambda b: geomops.LaplacianSolver(topology, STRENGTH)(b),
        {"cholespy": library(cholespy)},
    )


def scipy_editor(rest, topology, handles):
    """The same solve, with the handles' rows replaced by those of the identity."""
    from scipy import sparse

    matrix = geomops.LaplacianMatrix(
        topology, weights="cotangent", normalize=None, vertices=rest
    ).to_sparse_csr()
    laplacian = sparse.csr_array(
        tuple(x.numpy() for x in (matrix.values(), matrix.col_indices(), matrix.crow_indices()))
    )
    areas, held = (
        geomops.vertex_areas(rest, topology),
        rest.new_zeros(len(rest)).index_fill(0, handles, 1).numpy(),
    )
    energy = laplacian @ sparse.diags_array((areas.mean() / areas).numpy()) @ laplacian
    factors = sparse.linalg.splu((sparse.diags_array(1 - held) @ energy + sparse.diags_array(held)).tocsc())

    def edit(positions):
        moves = rest.new_zeros(len(rest), len(positions), 3)
        moves[handles] = (positions - rest[handles]).movedim(1, 0)
        solved = torch.from_numpy(factors.solve(moves.flatten(1).numpy()))
        return rest + solved.reshape(moves.shape).movedim(0, 1)

    return edit


@case(
    "LaplacianEditor",
    "{} × {}",
    tiny=(1, "icosahedron"),
    odd=(3, "spot"),
    more=[(8, "koala")],
    passes=(FORWARD,),
    variants=UNCOMPILED,
)
def editing(setting, batch, name):
    vertices, faces = setting.mesh(name)
    rest, topology, handles = vertices.double(), geomops.Topology(faces), torch.arange(0, len(vertices), 7)
    positions = vertices[handles] + 0.3 * vertices.std() * torch.randn(batch, len(handles), 3)
    peers = {"SciPy": library(scipy_editor, rest, topology, handles)}
    return Problem([positions], geomops.LaplacianEditor(rest, topology, handles), peers)
