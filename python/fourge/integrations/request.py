"""What a call of `from_pretrained` asks for, and what a framework makes of it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fourge.checkpoints import Checkpoint, Entry
from fourge.checkpoints.packing import FLOATS
from fourge.integrations.layers import StoredExperts


@dataclass
class Request:
    name: str
    checkpoint: Checkpoint
    model_class: Any
    config: Any
    dtype: torch.dtype | None
    strict: bool
    hub: dict[str, Any]
    options: dict[str, Any]
    """For the framework."""

    def float_type(self) -> torch.dtype:
        """The given one, or the configuration's if any tensor has it, or that of most plain weights."""
        if self.dtype is not None:
            return self.dtype
        sizes: Counter[torch.dtype] = Counter()
        for entry in self.checkpoint.entries.values():
            if entry.dtype is not None and entry.dtype in (*FLOATS, torch.float64) and entry.shape:
                sizes[entry.dtype] += entry.data.numel
        config = self.checkpoint.config
        declared = f"torch.{config.get('dtype') or config.get('torch_dtype')}"
        candidates = [dtype for dtype, _ in sizes.most_common()] or [torch.bfloat16, *FLOATS]
        return next((dtype for dtype in candidates if str(dtype) == declared), candidates[0])


@dataclass
class Outline:
    """A model on the CPU, whose quantized weights are stand-ins."""

    model: nn.Module
    dtype: torch.dtype
    experts: dict[str, StoredExperts] = field(default_factory=dict)


def read_plain(entry: Entry) -> Tensor:
    value, _, smooth = entry.read()
    assert isinstance(value, Tensor)
    return value if smooth is None else value * smooth
