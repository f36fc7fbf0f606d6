"""Soft-argmax, moments and divergences of heatmaps."""
