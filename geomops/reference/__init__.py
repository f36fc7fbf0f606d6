from .heatmap_divergence import heatmap_divergence
from .heatmap_moments import heatmap_moments
from .soft_argmax import soft_argmax
from .face_geometry import face_areas, face_normals, vertex_areas, vertex_normals
from .laplacian import laplacian, laplacian_loss
from .sparse_product import sparse_product
from .spiral_conv import spiral_conv, spiral_depthwise_conv
from .mesh_sdf import closest_points, mesh_sdf
from .winding_number import winding_number
