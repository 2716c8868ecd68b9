"""Modules over quantized weights."""

from fourge.nn.embedding import Embedding
from fourge.nn.linear import Linear
from fourge.nn.mlp import MLP, GatedMLP

__all__ = ["MLP", "Embedding", "GatedMLP", "Linear"]
