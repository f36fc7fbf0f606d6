"""Sparse products, Laplacians, their losses, smoothing and solves."""
