"""Modules over quantized weights."""

from fourge.nn.linear import Linear

__all__ = ["Linear"]
