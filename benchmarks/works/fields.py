import torch

import geomops
from benchmarks.work import FORWARD, OURS, Problem, Work, nbytes


def surface_error(theirs, ours):
    """Vertex and axis orders differ, and scikit-image adds vertices in ambiguous cells."""
    return max(
        abs(len(theirs) / len(ours) - 1),
        abs(float(torch.as_tensor(theirs.copy()).double().mean() / ours.double().mean().cpu()) - 1),
    )


def surface(setting, side):
    mesh = setting.mesh_near(3000)
    grid = geomops.Grid.around(mesh.vertices, setting.size(side, 24))
    values = geomops.sample_grid(geomops.MeshSDF(mesh.vertices, mesh.faces).to(setting.device), grid)

    def flying_edges():
        from vtkmodules import vtkCommonCore, vtkCommonDataModel, vtkFiltersCore
        from vtkmodules.util import numpy_support

        vtkCommonCore.vtkSMPTools.SetBackend("STDThread")
        vtkCommonCore.vtkSMPTools.Initialize(torch.get_num_threads())
        image = vtkCommonDataModel.vtkImageData(dimensions=grid.shape[::-1])
        image.GetPointData().SetScalars(numpy_support.numpy_to_vtk(values.numpy().ravel()))

        def extract(_):
            edges = vtkFiltersCore.vtkFlyingEdges3D(
                compute_normals=False, compute_gradients=False, compute_scalars=False
            )
            edges.SetInputData(image)
            edges.SetValue(0, 0)
            edges.Update()
            return numpy_support.vtk_to_numpy(edges.GetOutput().GetPoints().GetData())

        return extract

    def scikit_image():
        from skimage.measure import marching_cubes

        on_host = values.cpu().numpy()
        return lambda _: marching_cubes(on_host, 0)[0]

    prepare = {
        OURS: lambda: lambda v: geomops.marching_cubes(v)[0],
        "VTK Flying Edges": flying_edges,
        "scikit-image": scikit_image,
    }
    return Problem([values], prepare, ((nbytes(values), 0),) * 2, error=surface_error, tolerance=1e-2)


def works(setting):
    side, name = 256 if setting.device == "cpu" else 512, setting.mesh_near(3000).name
    # Both peers run on the host. On CUDA one is enough to check the result.
    peers = [("VTK Flying Edges", 2)] if setting.device == "cpu" else []
    for peer, target in *peers, ("scikit-image", 20):
        yield Work(
            "marching_cubes",
            f"{side}³ against {peer.split()[0]}",
            (peer,),
            {FORWARD: target},
            lambda: surface(setting, side),
            name,
        )
