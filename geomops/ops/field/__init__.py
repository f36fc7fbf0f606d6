"""Grids, features, Gaussians and marching cubes."""
