"""The commands of `python -m geomops`."""
