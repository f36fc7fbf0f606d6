import geomops
from tests.case import Case, normal
from tests.meshes import bowl, cube

VERTICES, FACES = bowl()
FACES = FACES.clone()
FACES[::9] = FACES[::9].flip(1)
DISTANCE = "mesh_sdf", "mesh_sdf_backward"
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
        kernels=WINDING if op == "winding_number" else DISTANCE,
        batched=1 if shared else 2,
        units=powers and ((1, 1), powers),
        cuda_module=True,
        main=main,
    )


def updated(sdf, vertices):
    """A new field, since threads share a case's. A pack keeps the cube as its first mesh."""
    own = sdf.to(sdf.vertices.device)
    return own.update([sdf.vertices[:8].to(vertices), vertices] if sdf.batch_shape else vertices)


def beside_the_cube():
    return geomops.MeshSDF.pack([cube(VERTICES.dtype), (VERTICES, FACES)])


def after_update(op, function, method, kernels):
    def call(api, sdf, points, vertices):
        if api is geomops.reference:
            return getattr(api, function)(points, vertices, FACES)
        return getattr(updated(sdf, vertices), method)(points)

    return Case(
        op,
        "updated",
        inputs(shared=False),
        call,
        lambda: geomops.MeshSDF(VERTICES, FACES),
        kernels=kernels,
        cuda_module=True,
        main=True,
    )


def from_pack(api, sdf, points, vertices):
    if api is geomops.reference:
        return api.mesh_sdf(points, vertices, FACES)
    return updated(sdf, vertices)(points, mesh_index=1)


def rays(shared):
    """Most start within the bowl and hit it."""
    return lambda batch: [0.4 * normal(*batch, 10, 3), normal(*batch, 10, 3), inputs(shared)(batch)[1]]


def cast(packed, **options):
    def call(api, sdf, origins, directions, vertices):
        if api is geomops.reference:
            hits = api.cast_rays(origins, directions, vertices, FACES, **options)
        else:
            mesh_index = 1 if packed else None
            hits = updated(sdf, vertices).cast_rays(origins, directions, mesh_index=mesh_index, **options)
        return hits.distance.masked_fill(hits.distance.isinf(), 0), hits.barycentric

    return call


CASES = [
    query("mesh_sdf", "mesh_sdf", "batched", (1,), main=True),
    query("mesh_sdf", "mesh_sdf", "clamped", None, shared=True, max_distance=(0.5, 0.2)),
    query("mesh_sdf", "mesh_sdf", "normal", (1,), sign="normal"),
    query("mesh_closest", "closest_points", "batched", (1, 0, 1, 0), main=True),
    query("mesh_closest", "closest_points", "unsigned", None, shared=True, signed=False, max_distance=0.6),
    query("winding_number", "winding_number", "shared", (0,), shared=True, main=True),
    Case(
        "mesh_sdf_prepared",
        "packed",
        inputs(shared=True),
        from_pack,
        beside_the_cube,
        kernels=DISTANCE,
        batched=1,
        cuda_module=True,
        main=True,
    ),
    after_update("mesh_closest_prepared", "closest_points", "closest", DISTANCE),
    after_update("winding_number_prepared", "winding_number", "winding_number", WINDING),
    Case(
        "cast_rays",
        "updated",
        rays(shared=False),
        cast(packed=False),
        lambda: geomops.MeshSDF(VERTICES, FACES),
        units=((1, 0, 1), (1, 0)),
        cuda_module=True,
        main=True,
    ),
    Case(
        "cast_rays",
        "packed",
        rays(shared=True),
        cast(packed=True, max_distance=0.8),
        beside_the_cube,
        batched=2,
        cuda_module=True,
    ),
]
