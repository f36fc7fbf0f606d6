import torch

import geomops

from ..works.solves import STRENGTH, system_of
from .pair import Pair, row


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
