"""Modules over quantized weights."""

from fourge.nn.linear import Linear
from fourge.nn.mlp import MLP, GatedMLP

__all__ = ["MLP", "GatedMLP", "Linear"]
