"""Data that is built once and used in many calls."""
