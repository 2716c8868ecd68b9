"""One NVFP4 global scale for the layers that serving engines join, since they keep only one for all."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fourge.qtensor import quantize

_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)


def scale_group(name: str) -> list[str]:
    """The dotted names of the layers that would share a scale with this one, itself included."""
    prefix, dot, last = name.rpartition(".")
    return [prefix + dot + one for one in next((group for group in _JOINED if last in group), [last])]


def shared_global_scale(weights: Iterable[Tensor]) -> Tensor:
    """What `quantize` would compute for these finite weights as one matrix."""
    extremes = [extreme.float() for weight in weights for extreme in weight.aminmax()]
    block = torch.stack([extreme.to(extremes[0].device) for extreme in extremes])[:, None].repeat(1, 16)
    return quantize(block).global_scale
