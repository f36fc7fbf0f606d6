"""Rotations, the kinematic chain, skinning and basis products."""
