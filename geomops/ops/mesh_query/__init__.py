"""Distances, closest points, winding numbers and rays."""
