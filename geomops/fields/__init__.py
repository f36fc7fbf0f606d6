"""Scalar fields in space, and conversions between them and meshes."""
