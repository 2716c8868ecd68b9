"""Modules over quantized weights."""

from fourge.nn.embedding import Embedding
from fourge.nn.linear import Linear
from fourge.nn.mlp import MLP, GatedMLP
from fourge.nn.moe import Experts, MoE

__all__ = ["MLP", "Embedding", "Experts", "GatedMLP", "Linear", "MoE"]
