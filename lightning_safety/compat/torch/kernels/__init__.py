"""Kernels that torch has no public, or no steady, way to call."""
