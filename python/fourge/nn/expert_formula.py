"""What lies between an expert's two products."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": lambda v: F.gelu(v, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda v: F.relu(v).square(),
}


@dataclass(frozen=True)
class ExpertFormula:
    """The fields are the keywords of `fourge.moe` that have the same names."""

    activation: str = "silu"
    gated: bool = True
    interleave: int | None = None
    up_first: bool = False
    clamp: float | None = None
    gate_alpha: float = 1.0
    up_offset: float = 0.0

    def halves(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The gate's and the up projection's columns."""
        runs = z.unflatten(-1, (-1, 2, self.interleave or z.shape[-1] // 2))
        first, second = (half.flatten(-2) for half in runs.unbind(-2))
        return (second, first) if self.up_first else (first, second)

    def plain(self, z: Tensor) -> Tensor:
        """The formula in plain PyTorch, for comparing other code with."""
        if not self.gated:
            return ACTIVATIONS[self.activation](z)
        gate, up = self.halves(z)
        if self.clamp is not None:
            gate, up = gate.clamp(max=self.clamp), up.clamp(-self.clamp, self.clamp)
        if self.gate_alpha == 1:
            gate = ACTIVATIONS[self.activation](gate)
        else:
            gate = gate * (self.gate_alpha * gate).sigmoid()
        return gate * (up + self.up_offset if self.up_offset else up)
