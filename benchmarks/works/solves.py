import torch

import geomops

from ..work import FORWARD, OURS, Problem, Work, nbytes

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


def torus(side):
    """One part, whose separators are as long as those of a real mesh of its size."""
    corners = torch.arange(side * side).view(side, side)
    quads = torch.stack([corners.roll(shift, (0, 1)) for shift in ((0, 0), (1, 0), (1, 1), (0, 1))], dim=-1)
    return quads[..., [0, 1, 2, 0, 2, 3]].view(-1, 3)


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
    def work(name, target, setup, source="generated"):
        return Work("LaplacianSolver", name, ("cholespy",), {FORWARD: target}, setup, source)

    mesh, side = setting.mesh_near(50_000), setting.size(707, 9)
    size = f"{len(mesh.vertices):,} vertices"
    yield work(f"{size}, 3 columns", 2, lambda: solves(setting, mesh.faces, 1), mesh.name)
    yield work(f"{size}, 96 columns", 8, lambda: solves(setting, mesh.faces, 32), mesh.name)
    yield work("484 vertices, 3 columns", 1, lambda: solves(setting, torus(22), 1))
    if setting.device == "cpu":
        # Factoring takes the CPU seconds, whichever device then solves.
        yield work(f"{size}, built and solved once", 1.5, lambda: building(setting, mesh.faces), mesh.name)
        yield work(f"{side**2:,} vertices, 3 columns", 1, lambda: solves(setting, torus(side), 1))
