import geomops

from ..meshes import bowl, cube
from .case import Case, normal

VERTICES, FACES = bowl()
FACES = FACES.clone()
FACES[::9] = FACES[::9].flip(1)
WINDING = "winding_numbers", "winding_numbers_backward"


def inputs(shared):
    return lambda batch: [
        0.7 * normal(*batch, 10, 3),
        VERTICES + 0.04 * normal(*(() if shared else batch), *VERTICES.shape),
    ]


def query(op, function, variant, powers, shared=False, main=False, **options):
    return Case(
        op,
        variant,
        inputs(shared),
        lambda api, faces, points, vertices: getattr(api, function)(points, vertices, faces, **options),
        lambda: FACES,
        kernels=WINDING if op == "winding_number" else ("mesh_sdf", "mesh_sdf_backward"),
        batched=1 if shared else 2,
        units=powers and ((1, 1), powers),
        cuda_module=True,
        main=main,
    )


def updated(api, sdf, points, vertices):
    if api is geomops.reference:
        return api.winding_number(points, vertices, FACES)
    return sdf.update(vertices).winding_number(points)


def from_pack(api, sdf, points, vertices):
    if api is geomops.reference:
        return api.mesh_sdf(points, vertices, FACES)
    return sdf.update([cube()[0].to(vertices), vertices])(points, mesh_index=1)


CASES = [
    query("mesh_sdf", "mesh_sdf", "batched", (1,), main=True),
    query("mesh_sdf", "mesh_sdf", "clamped", None, shared=True, max_distance=(0.5, 0.2)),
    query("mesh_closest", "closest_points", "batched", (1, 0, 1, 0), main=True),
    query("mesh_closest", "closest_points", "unsigned", None, shared=True, signed=False, max_distance=0.6),
    query("winding_number", "winding_number", "shared", (0,), shared=True, main=True),
    Case(
        "mesh_sdf",
        "packed",
        inputs(shared=True),
        from_pack,
        lambda: geomops.MeshSDF.pack([cube(VERTICES.dtype), (VERTICES, FACES)]),
        batched=1,
        cuda_module=True,
    ),
    Case(
        "winding_number",
        "updated",
        inputs(shared=False),
        updated,
        lambda: geomops.MeshSDF(VERTICES, FACES),
        kernels=WINDING,
        cuda_module=True,
    ),
]
