"""One NVFP4 global scale for the layers that serving engines join, since they keep only one for all."""

from collections.abc import Collection, Sequence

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


def scale_groups(names: Collection[str]) -> list[tuple[str, ...]]:
    """Divides the layers that are to be quantized into those that share a scale, in their order."""
    chosen = set(names)
    return list(dict.fromkeys(tuple(one for one in scale_group(name) if one in chosen) for name in names))


def shared_global_scale(weights: Sequence[Tensor], format: str) -> Tensor | None:
    """What `quantize` would compute for a group's finite weights as one matrix. None if it shares none."""
    if format != "nvfp4" or len(weights) == 1:
        return None
    extremes = [extreme.float() for weight in weights for extreme in weight.aminmax()]
    block = torch.stack([extreme.to(extremes[0].device) for extreme in extremes])[:, None].repeat(1, 16)
    return quantize(block).global_scale
