from .ops.soft_argmax import soft_argmax
from .ops.heatmap_moments import heatmap_moments
from .ops.heatmap_divergence import heatmap_divergence
from .prepared.grid import Grid
from . import reference
from .ops.face_geometry import face_areas, face_normals, vertex_areas, vertex_normals
from .ops.laplacian import laplacian
from .ops.laplacian_loss import laplacian_loss
from .ops.laplacian_matrix import LaplacianMatrix
from .ops.mesh_losses import edge_length_loss, normal_consistency_loss
from .ops.sample_surface import sample_surface
from .ops.smoothing import laplacian_smooth, taubin_smooth
from .ops.sparse_product import sparse_product
from .prepared.sparse_matrix import SparseMatrix
from .prepared.topology import Topology
from .shapes import icosphere
from .ops.spiral_conv import spiral_conv, spiral_depthwise_conv
from .prepared.spirals import Spirals, spiral_indices
from .ops.mesh_sdf import closest_points, mesh_sdf
from .ops.winding_number import winding_number
from .fields.mesh_sdf import MeshSDF
from .files import load_mesh
