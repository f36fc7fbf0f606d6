import torch

import geomops
from benchmarks.case import FORWARD, Problem, case, plain
from benchmarks.checks import worst

from .geometry import area_vectors

LEFT_OUT = {"only a container": "SurfaceSamples Welded", "built once, with no counterpart": "icosphere"}


def moments_error(theirs, ours):
    """The samples differ, so this compares their means and mean squares, in standard errors."""
    theirs, ours = theirs.double(), ours.double()
    errors = [
        ((a.mean(1) - b.mean(1)).abs() / a.std(1)).max() * a.shape[1] ** 0.5
        for a, b in ((theirs, ours), (theirs.square(), ours.square()))
    ]
    return worst(*errors)


@case(
    "sample_surface",
    "{} × {} vertices, {} points",
    tiny=(1, 12, 50),
    odd=(7, 4321, 3001),
    more=[(16, 130_000, 100_000)],
)
def sample_surface(setting, batch, vertex_count, count):
    topology, vertices = setting.batch_of(batch, vertex_count)
    faces, drawn = topology.faces.T.contiguous(), []

    def mix(v, chosen, weights):
        corners = (v.gather(1, corner[chosen].unsqueeze(-1).expand(-1, -1, 3)) for corner in faces)
        a, b, c = (corner * weight for corner, weight in zip(corners, weights, strict=True))
        return a + b + c

    def formula(v):
        chosen = area_vectors(faces, v.detach()).norm(dim=-1).multinomial(count, replacement=True)
        root, turn = torch.rand(2, len(v), count, 1, dtype=v.dtype, device=v.device)
        root = root.sqrt()
        return mix(v, chosen, (1 - root, root * (1 - turn), root * turn))

    def ours(v):
        drawn[:] = [geomops.sample_surface(v, topology, count)]
        return drawn[0].points

    def at_our_samples(v):
        return mix(v, drawn[0].face, drawn[0].barycentric.detach().to(v).split(1, -1))

    options = {"check": moments_error, "tolerance": 8, "gradient_tolerance": None, "expected": at_our_samples}
    return Problem([vertices], ours, plain(formula), **options)


@case(
    "interpolate_on_surface",
    "{} vertices, {} points, {} channels",
    tiny=(12, 5, 3),
    odd=(4321, 3001, 7),
    more=[(50_000, 500_000, 24)],
)
def interpolate(setting, vertex_count, count, channels):
    vertices, faces = (x.to(setting.device) for x in setting.mesh_of(vertex_count))
    location = geomops.sample_surface(vertices, geomops.Topology(faces, len(vertices)), count)
    chosen, weights = location.face, setting.put(location.barycentric)[..., None]
    peers = plain(lambda values: (values[faces[chosen]] * weights).sum(-2))
    values = torch.randn(len(vertices), channels)
    return Problem([values], lambda x: geomops.interpolate_on_surface(x, faces, location), peers)


@case(
    "weld", "{} vertices", tiny=(12,), odd=(4321,), more=[(10**5,)], passes=(FORWARD,), variants=("1 thread",)
)
def weld(setting, count):
    mesh = setting.mesh_of(count)
    soup, faces = mesh.vertices[mesh.faces].flatten(0, 1), torch.arange(mesh.faces.numel()).view(-1, 3)

    def by_unique():
        vertices, index = soup.unique(dim=0, return_inverse=True)
        return vertices, index[faces]

    def error(theirs, ours):
        """The two number their vertices differently."""
        return float(
            len(theirs[0]) != len(ours[0]) or not torch.equal(theirs[0][theirs[1]], ours[0][ours[1]])
        )

    return Problem([], lambda: geomops.weld(soup, faces), {"eager": by_unique}, check=error)
