"""The functions that have kernels, again in plain PyTorch. These are the specification."""

from .face_geometry import face_areas, face_normals, vertex_areas, vertex_normals
from .heatmap_divergence import heatmap_divergence
from .heatmap_moments import heatmap_moments
from .laplacian import laplacian, laplacian_loss
from .mesh_sdf import closest_points, mesh_sdf
from .soft_argmax import soft_argmax
from .sparse_product import sparse_product
from .spiral_conv import spiral_conv, spiral_depthwise_conv
from .winding_number import winding_number

__all__ = [
    "closest_points",
    "face_areas",
    "face_normals",
    "heatmap_divergence",
    "heatmap_moments",
    "laplacian",
    "laplacian_loss",
    "mesh_sdf",
    "soft_argmax",
    "sparse_product",
    "spiral_conv",
    "spiral_depthwise_conv",
    "vertex_areas",
    "vertex_normals",
    "winding_number",
]
