"""Reads and writes quantized checkpoints. See docs/checkpoints.md.

checkpoint = open_checkpoint(path)    # reads only headers and configuration
checkpoint.dialect, checkpoint.precision, checkpoint.config
entry = checkpoint.entries["model.layers.0.self_attn.q_proj.weight"]
entry.kind, entry.shape, entry.format, entry.precision
value, input_scale, smooth = checkpoint.read(entry.name, "cuda")

experts = checkpoint.experts["model.layers.0.mlp.experts"]    # stacked or stored one by one
gate_up, down, gate_up_bias, down_bias = experts.read(range(0, 16), "cuda")
"""

from fourge.checkpoints.checkpoint import Checkpoint, load_weights, open_checkpoint
from fourge.checkpoints.entry import Entry, Weight
from fourge.checkpoints.experts import Experts, ExpertWeights
from fourge.checkpoints.saving import save_pretrained

__all__ = [
    "Checkpoint",
    "Entry",
    "ExpertWeights",
    "Experts",
    "Weight",
    "load_weights",
    "open_checkpoint",
    "save_pretrained",
]
