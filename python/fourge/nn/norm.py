"""The norm before an MLP, as one kernel that writes what the first product reads."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fourge._shapes import EIGHT_BIT
from fourge.nn.linear import Linear
from fourge.norms import layer_norm, rms_norm
from fourge.qtensor import QTensor

# A GPU multiplies fewer tokens as they are, which is exact and faster than from 8 bits.
GPU_W4A8_TOKENS = 9


def _operand_format(x: Tensor, layer: Linear) -> str | None:
    # `precision` applies only to 4-bit weights.
    if layer.format in EIGHT_BIT or not layer.takes_quantized_input():
        return None
    if layer.precision == "w4a8":
        return None if x.is_cuda and math.prod(x.shape[:-1]) < GPU_W4A8_TOKENS else "w4a8"
    return "nvfp4" if layer.precision == "w4a4" and layer.format == "nvfp4" else None


@dataclass(frozen=True)
class Norm:
    """The formula of a norm module, whose `weight` and `bias` stay where they are."""

    centred: bool
    eps: float

    @staticmethod
    def of_pytorch(module: nn.Module) -> "Norm | None":
        """For an `nn.LayerNorm` or `nn.RMSNorm` over the last dimension."""
        if not isinstance(module, nn.LayerNorm | nn.RMSNorm) or len(module.normalized_shape) != 1:
            return None
        if type(module).forward not in (nn.LayerNorm.forward, nn.RMSNorm.forward):
            return None
        eps = torch.finfo(torch.float32).eps if module.eps is None else module.eps
        return Norm(isinstance(module, nn.LayerNorm), eps)

    def operand(
        self, module: nn.Module, x: Tensor, scale: Tensor | None, shift: Tensor | None, layer: Linear
    ) -> Tensor | QTensor:
        """module(x) * (1 + scale) + shift, in the form that `layer` takes fastest."""
        norm = layer_norm if self.centred else rms_norm
        result: Tensor | QTensor = norm(
            x, module.weight, bias=module.bias if self.centred else None,  # type: ignore[arg-type]
            scale=scale, shift=shift, eps=self.eps, out_format=_operand_format(x, layer),
        )  # fmt: skip
        return result
