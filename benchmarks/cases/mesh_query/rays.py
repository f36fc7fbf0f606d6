import torch

import geomops
from benchmarks.case import FORWARD, Problem, case, library, nbytes
from benchmarks.checks import share_unequal

from .distance import CLOSED, equals_at_samples
from .peers import open3d_rays

LEFT_OUT = {"only a container": "RayHits"}
LABEL = "{1}² rays, {0}"


def rays(mesh, kind, side):
    """A camera that the mesh fills, row by row; or rays from anywhere in its box, in any direction."""
    low, high = mesh.vertices.aminmax(dim=0)
    if kind == "scattered":
        return low + (high - low) * torch.rand(side**2, 3), torch.randn(side**2, 3)
    # The camera faces the broad side of the box, and its picture just covers that.
    depth, across, up = torch.eye(3)[(high - low).argsort()] * (high - low) / 2
    steps = torch.linspace(-1, 1, side)
    eye = torch.nn.functional.normalize(depth + 0.1 * (across + up), dim=0) * 1.5 * (high - low).norm()
    pixels = (steps.view(-1, 1, 1) * up + steps.view(-1, 1) * across).view(-1, 3)
    return ((low + high) / 2 + eye).expand_as(pixels).contiguous(), pixels - eye


def casting(setting, name, side, kind):
    mesh = setting.mesh(name)
    inputs = [setting.put(x).float() for x in rays(mesh, kind, side)]
    if setting.dtype == torch.float32 and side < 100:
        # The check of bfloat16 builds this size again in float32, and needs the same rays.
        inputs = [x.bfloat16().float() for x in inputs]
    sdf = geomops.MeshSDF(mesh.vertices.to(setting.device, setting.wide), mesh.faces)

    def expected(places):
        chosen = [x[places].double() for x in inputs]
        return geomops.reference.cast_rays(*chosen, sdf.vertices.double(), sdf.faces).distance

    return Problem(
        inputs,
        lambda *given: sdf.cast_rays(*given).distance,
        {"Open3D": library(open3d_rays, mesh, *inputs)},
        check=share_unequal,
        tolerance=1e-3,
        verify=equals_at_samples(expected),
        floor=[(nbytes(mesh.vertices, mesh.faces.int(), *inputs) + 24 * side**2, 0)],
    )


SIZES = {"tiny": ("icosahedron", 3), "sizes": [(name, 500) for name in CLOSED], "gpu": [("koala", 2048)]}


@case("MeshSDF.cast_rays, camera", LABEL, **SIZES, passes=(FORWARD,))
def camera(setting, name, side):
    return casting(setting, name, side, "camera")


@case(
    "MeshSDF.cast_rays, scattered",
    LABEL,
    **SIZES,
    odd=("blob 4", 55),
    more=[("blob 6", 1414)],
    passes=(FORWARD,),
)
def scattered(setting, name, side):
    return casting(setting, name, side, "scattered")
