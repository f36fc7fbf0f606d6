import functools

import torch

import geomops
from benchmarks.case import Problem, case, nbytes, plain, traffic
from benchmarks.cases.sparse.product import face_pairs

MESHES = {"tiny": (1, 12), "odd": (7, 4321), "more": [(16, 130_000)]}
BATCH = [(32, 13_000)]


def area_vectors(faces, vertices):
    """Twice the area times the normal, for faces as (3, F)."""
    a, b, c = (vertices.index_select(1, corner) for corner in faces)
    return torch.linalg.cross(b - a, c - a)


def unit(vectors):
    return vectors / vectors.norm(dim=-1, keepdim=True)


def problem(op, formula, topology, vertices):
    """`formula` takes the faces as (3, F), and the vertices."""
    ours, peers = (
        functools.partial(op, topology=topology),
        plain(functools.partial(formula, topology.faces.T.contiguous())),
    )
    floor = traffic([vertices], nbytes(topology.faces.int(), ours(vertices.to(topology.faces.device))))
    return Problem([vertices], ours, peers, tolerance=1e-3, floor=floor, graph=True)


@case("vertex_normals", **MESHES, sizes=BATCH, gpu=[*BATCH, (1, 500_000)])
def vertex_normals(setting, *size):
    def formula(faces, v):
        cross, total = area_vectors(faces, v), torch.zeros_like(v)
        for corner in faces:
            total = total.index_add(1, corner, cross)
        return unit(total)

    return problem(geomops.vertex_normals, formula, *setting.batch_of(*size))


@case("face_normals", **MESHES, gpu=BATCH)
def face_normals(setting, *size):
    return problem(geomops.face_normals, lambda f, v: unit(area_vectors(f, v)), *setting.batch_of(*size))


@case("face_areas", **MESHES, gpu=BATCH)
def face_areas(setting, *size):
    return problem(
        geomops.face_areas, lambda f, v: area_vectors(f, v).norm(dim=-1) / 2, *setting.batch_of(*size)
    )


@case("vertex_areas", **MESHES)
def vertex_areas(setting, *size):
    def formula(faces, v):
        thirds = area_vectors(faces, v).norm(dim=-1) / 6
        return v.new_zeros(v.shape[:2]).index_add(1, faces.flatten(), thirds.repeat(1, 3))

    return problem(geomops.vertex_areas, formula, *setting.batch_of(*size))


@case("edge_length_loss", **MESHES)
def edge_length_loss(setting, *size):
    topology, vertices = setting.batch_of(*size)
    first, second = topology.edges.T.contiguous()

    def formula(_, v):
        return (v.index_select(1, first) - v.index_select(1, second)).square().sum(-1).mean()

    return problem(geomops.edge_length_loss, formula, topology, vertices)


@case("normal_consistency_loss", **MESHES)
def normal_consistency_loss(setting, *size):
    topology, vertices = setting.batch_of(*size)
    first, second = face_pairs(topology.faces.T, topology.num_vertices)

    def formula(faces, v):
        normals = unit(area_vectors(faces, v))
        return 1 - (normals.index_select(1, first) * normals.index_select(1, second)).sum(-1).mean()

    return problem(geomops.normal_consistency_loss, formula, topology, vertices)
