import torch

import geomops
from benchmarks.works.solves import STRENGTH, system_of

from .pair import TINY, Pair, row


@row("LaplacianSolver")
def _(scale):
    """PyTorch has no sparse solve on the CPU, so the peer is SciPy's, also factored beforehand."""
    from scipy import sparse

    mesh = scale.mesh()
    topology = geomops.Topology(mesh.faces)
    places, entries = system_of(topology)
    dtype = torch.promote_types(scale.dtype, torch.float32)
    system = sparse.csc_array((entries.to(dtype).numpy(), tuple(places.numpy())))
    factors = sparse.linalg.splu(system, permc_spec="MMD_AT_PLUS_A", options={"SymmetricMode": True})

    def plain(b):
        columns = b.to(dtype).movedim(1, 0)
        return (
            torch.from_numpy(factors.solve(columns.flatten(1).numpy())).reshape(columns.shape).movedim(0, 1)
        )

    solver, b = geomops.LaplacianSolver(topology, STRENGTH), scale.batch_of(mesh, 1, 3, 8)
    return Pair(solver, plain, [b], peer="SciPy", differentiable=False, compiles=False)


@row("LaplacianEditor")
def _(scale):
    """The same solve by SciPy, with the handles' rows replaced by those of the identity."""
    from scipy import sparse

    # A mesh cut to size has pieces without a handle, on which the peer's system is singular.
    mesh = scale.mesh() if scale.size == TINY else scale.setting.mesh_near(scale.pick(None, 4321, 50_000))
    rest, topology = mesh.vertices.double(), geomops.Topology(mesh.faces)
    handles = torch.arange(0, len(rest), scale.pick(4, 7, 7))
    matrix = geomops.LaplacianMatrix(
        topology, weights="cotangent", normalize=None, vertices=rest
    ).to_sparse_csr()
    laplacian = sparse.csr_array(
        tuple(x.numpy() for x in (matrix.values(), matrix.col_indices(), matrix.crow_indices()))
    )
    areas, held = (
        geomops.vertex_areas(rest, topology),
        torch.zeros(len(rest)).double().index_fill(0, handles, 1),
    )
    energy = laplacian @ sparse.diags_array((areas.mean() / areas).numpy()) @ laplacian
    factors = sparse.linalg.splu(
        (sparse.diags_array(1 - held.numpy()) @ energy + sparse.diags_array(held.numpy())).tocsc()
    )

    def plain(positions):
        moves = rest.new_zeros(len(rest), len(positions), 3)
        moves[handles] = (positions - rest[handles]).movedim(1, 0)
        return rest + torch.from_numpy(factors.solve(moves.flatten(1).numpy())).reshape(moves.shape).movedim(
            0, 1
        )

    editor, positions = (
        geomops.LaplacianEditor(rest, topology, handles),
        scale.batch_of(mesh, 1, 3, 8)[:, handles],
    )
    return Pair(editor, plain, [positions], peer="SciPy", differentiable=False, compiles=False)
