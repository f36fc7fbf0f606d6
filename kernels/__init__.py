"""Triton kernels. Each launcher takes the arguments of the CPU kernel that has its name."""
