"""Kernels as operators, and the factorisations that approximate them."""
