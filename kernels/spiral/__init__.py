"""Spiral convolutions."""
