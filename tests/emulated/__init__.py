"""Runs the kernels of another processor's CPU module under an emulator, while torch and the tests stay native."""
