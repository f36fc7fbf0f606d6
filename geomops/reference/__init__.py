from .heatmap_divergence import heatmap_divergence
from .heatmap_moments import heatmap_moments
from .soft_argmax import soft_argmax
