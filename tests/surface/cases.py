import torch

import geomops
from geomops.ops.surface.sample_surface import sample_op
from geomops.reference.surface import sample_surface as sampling
from tests.case import Case, normal
from tests.sparse.cases import SPHERE, SPHERES, VERTICES, packed, shapes, topology


def geometry(name, power, op="face_geometry"):
    return Case(
        op,
        name,
        lambda batch: [shapes(batch)],
        lambda api, mesh, v: getattr(api, name)(v, mesh),
        topology,
        units=((1,), (power,)),
        main=name != "face_normals",
    )


def hinged():
    """A bowl, beside three faces on one edge, one of them reversed, and a face that repeats an index."""
    fan = geomops.Topology([[0, 1, 2], [1, 0, 3], [0, 1, 4], [2, 1, 5], [3, 3, 0]])
    return geomops.Topology.pack([topology(), fan])


def edge_loss(variant, prepare=topology, extra=0, target=0.0, main=False):
    """Without a target, one length per edge is an input."""
    count, edges = len(VERTICES) + extra, len(prepare().edges)
    return Case(
        "difference_loss",
        f"edges-{variant}",
        lambda batch: [normal(*batch, count, 3), *([normal(*batch, edges).abs()] if target is None else [])],
        lambda api, mesh, v, lengths=target: api.edge_length_loss(v, mesh, target_length=lengths),
        prepare,
        kernels=("difference_loss", "sparse_product"),
        units=None if target else ((1, 1) if target is None else (1,), (2,)),
        reduces=True,
        main=main,
    )


def normal_loss(variant, prepare, extra):
    return Case(
        "difference_loss",
        f"normals-{variant}",
        lambda batch: [torch.cat([shapes(batch), normal(*batch, extra, 3)], dim=-2)],
        lambda api, mesh, v: api.normal_consistency_loss(v, mesh),
        prepare,
        kernels=("difference_loss", "sparse_product", "face_geometry", "face_geometry_backward"),
        units=((1,), (0,)),
        reduces=True,
    )


def surface_points(api, mesh, vertices):
    """The faces are chosen by fixed areas and numbers, so that a step of the vertices cannot change one."""
    batch, counts = vertices.shape[:-2], (len(mesh.faces), 14, 28)
    vertices = vertices if vertices.itemsize > 2 else vertices.float()
    areas, quantiles, offsets = (
        (torch.arange(n, device=vertices.device) * 37 % 64 + 0.5).div(64).expand(*batch, n) for n in counts
    )
    chosen_by = (
        areas.to(vertices.dtype),
        quantiles.double(),
        offsets.to(vertices.dtype).unflatten(-1, (14, 2)),
    )
    if api is geomops:
        return sample_op(vertices, *chosen_by, mesh.triangles, mesh.face_starts)[0]
    return sampling.formula(vertices, mesh.faces, *sampling.choose(*chosen_by, mesh.face_starts))


CASES = [
    Case(
        "sample_surface",
        "packed",
        lambda batch: [normal(*batch, len(VERTICES) + 8, 3)],
        surface_points,
        packed,
        units=((1,), (1,)),
        main=True,
    ),
    edge_loss("zero"),
    edge_loss("packed", hinged, 6, target=0.7),
    edge_loss("lengths", target=None, main=True),
    normal_loss("bowl", topology, 0),
    normal_loss("packed", hinged, 6),
    geometry("face_normals", 0),
    geometry("vertex_normals", 0, "vertex_normals"),
    geometry("vertex_areas", 2),
]

FULL_SIZE = [
    (
        "difference_loss",
        lambda v, t: (
            geomops.edge_length_loss(v, SPHERE, target_length=t),
            geomops.edge_length_loss(v, SPHERE, target_length=0.5),
            geomops.normal_consistency_loss(v, SPHERE),
        ),
        [SPHERES, (8, len(SPHERE.edges))],
        (torch.float32,),
    ),
    ("sample_surface", lambda v: geomops.sample_surface(v, SPHERE, 5000).points, [SPHERES], (torch.float32,)),
    (
        "face_geometry",
        lambda v: (geomops.face_normals(v, SPHERE), geomops.vertex_normals(v, SPHERE)),
        [SPHERES],
        (torch.float32,),
    ),
]
