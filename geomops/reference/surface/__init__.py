"""Normals, areas, edge and normal losses, sampling and welding."""
