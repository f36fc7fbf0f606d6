"""Nearest points, chamfer distances and farthest points."""
