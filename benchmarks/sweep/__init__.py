"""Every public function and module beside plain PyTorch, on sizes, dtypes and layouts that were not tuned."""

import importlib

from .pair import PAIRS

FAMILIES = "heatmaps meshes spirals fields gaussians solves mesh_queries clouds shape_models builders"
for family in FAMILIES.split():
    importlib.import_module(f"{__name__}.{family}")

# Public names with no row, and why.
LEFT_OUT = {
    "only a container or a base class": (
        "Body Closest HeatmapMoments MeshHierarchy Neighbors Points PreparedModule RayHits "
        "SurfaceMetrics SurfaceSamples Welded"
    ),
    "one call into a library": "load_mesh load_points load_sdf save_mesh save_sdf plot_field plot_mesh",
    "built once, and without a counterpart in PyTorch": "Skeleton Spirals icosphere spiral_indices",
    "built once, and compared with libigl in the tests": "mesh_hierarchy",
}

__all__ = ["LEFT_OUT", "PAIRS"]
