import torch

import geomops
from benchmarks.work import FORWARD, OURS, Problem, Work, nbytes

STRENGTH = 20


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


def solves(setting, faces, meshes):
    topology = geomops.Topology(faces).to(setting.device)
    count, solver = topology.num_vertices, geomops.LaplacianSolver(topology, STRENGTH)

    b = setting.normal(meshes, count, 3)

    def peer():
        # It gets its own layout, (V, columns), ready made, and its result is only viewed as a batch.
        solve, columns = cholespy_solver(count, *system_of(topology)), b.movedim(0, 1).reshape(count, -1)
        return lambda _: solve(columns).view(count, meshes, 3).movedim(1, 0)

    factors = solver.factors.values.single
    floor = (2 * nbytes(b, factors), 4 * factors.numel() * 3 * meshes)
    return Problem([b], {OURS: lambda: solver, "cholespy": peer}, (floor, floor))


def building(setting, faces):
    topology = geomops.Topology(faces).to(setting.device)
    system = system_of(topology)
    prepare = {
        OURS: lambda: lambda b: geomops.LaplacianSolver(topology, STRENGTH)(b),
        "cholespy": lambda: lambda b: cholespy_solver(len(b), *system)(b),
    }
    return Problem([setting.normal(topology.num_vertices, 3)], prepare)


def works(setting):
    def work(name, target, mesh, setup):
        return Work("LaplacianSolver", name, ("cholespy",), {FORWARD: target}, setup, mesh.name)

    def size(mesh):
        return f"{len(mesh.vertices):,} vertices"

    small, mesh = setting.mesh_near(500), setting.mesh_near(50_000)
    yield work(f"{size(mesh)}, 3 columns", 2, mesh, lambda: solves(setting, mesh.faces, 1))
    yield work(f"{size(mesh)}, 96 columns", 8, mesh, lambda: solves(setting, mesh.faces, 32))
    yield work(f"small, {size(small)}, 3 columns", 1, small, lambda: solves(setting, small.faces, 1))
    # Copies, because the peer takes minutes to factor one part of this size.
    yield work(
        "500,000 vertices in copies, 3 columns",
        1,
        mesh,
        lambda: solves(setting, setting.mesh_of(500_000).faces, 1),
    )
    if setting.device == "cpu":
        yield work(f"{size(mesh)}, built and solved once", 1.5, mesh, lambda: building(setting, mesh.faces))
