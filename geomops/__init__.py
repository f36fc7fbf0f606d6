from .ops.soft_argmax import soft_argmax
from .ops.heatmap_moments import heatmap_moments
from .ops.heatmap_divergence import heatmap_divergence
from .prepared.grid import Grid
from . import reference
