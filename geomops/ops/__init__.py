"""Public functions with kernels: checks, op definition and gradient."""
