"""Loops that apply a scalar function across several arrays at once, on the CPU or a GPU.

A pass loads one element of each of its streams, computes, and either stores or reduces.
`description` says what a pass is, and `cpu` and `cuda` turn one into a kernel.
"""
