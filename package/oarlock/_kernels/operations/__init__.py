"""Tensor operations as calls of passes.

An operation is first *recorded*: given `View`s of its operands, it adds calls to their `Recorder`.
The result is a *routine*, which runs on any arrays of the same forms. Eager mode records one
operation at a time, and a static program as many as it can.
"""
