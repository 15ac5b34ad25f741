"""Compiled kernels: the only code that imports Numba or touches raw addresses."""
