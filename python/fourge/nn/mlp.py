"""MLPs whose activation or gate runs in the first product, after a norm that quantizes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fourge.functional import gated_linear
from fourge.nn.joined import JoinedRows
from fourge.nn.linear import Linear
from fourge.nn.norm import Norm
from fourge.qtensor import QTensor


@dataclass(frozen=True)
class Activation:
    """What follows an MLP's first product."""

    name: str
    gated: bool = False
    up_first: bool = False

    def product(
        self, x: Tensor | QTensor, layer: Linear, rows: Linear | JoinedRows, dtype: torch.dtype
    ) -> Tensor:
        """The hidden values, from the settings of `layer` and the weights of `rows`.

        `dtype` is that of the MLP's input, which a quantized `x` no longer tells.
        """
        out_dtype = None if torch.is_autocast_enabled("cuda" if x.device.type == "cuda" else "cpu") else dtype
        gate: dict[str, Any] = {"operation": gated_linear, "up_first": self.up_first} if self.gated else {}
        return layer.product(x, rows.qweight, rows.bias, activation=self.name, out_dtype=out_dtype, **gate)


class _TwoProducts(nn.Module):
    def __init__(self, up: Linear, down: Linear, activation: Activation, norm: nn.Module | None) -> None:
        super().__init__()
        owner = type(self).__name__
        for name, layer in (("the first layer", up), ("down", down)):
            if not isinstance(layer, Linear) or layer.activation:
                raise ValueError(f"{owner}: {name} is {layer}, but must be a fourge.nn.Linear, unactivated")
        if up.out_features != down.in_features * (2 if activation.gated else 1):
            raise ValueError(
                f"{owner}: the first layer has {up.out_features} outputs, but must have "
                f"{'twice ' * activation.gated}the {down.in_features} inputs of down"
            )
        self._formula = None if norm is None else Norm.of_pytorch(norm)
        if norm is not None and self._formula is None:
            raise ValueError(f"{owner}: norm is {norm}, but must be an nn.LayerNorm or nn.RMSNorm of rows")
        self.norm, self.up, self.down = norm, up, down
        self._activation = activation
        # A call without tokens refuses bad arguments now, and not in the middle of a model's first pass.
        with torch.no_grad():
            self.forward(torch.empty(0, up.in_features, dtype=up.dtype, device=up.qweight.device))

    def forward(self, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
        """`scale` and `shift` make the norm adaptive: norm(x) * (1 + scale) + shift."""
        up, norm = self.up, self.norm
        operand: Tensor | QTensor = x
        if norm is not None and self._formula is not None:
            operand = self._formula.operand(norm, x, scale, shift, up)
        elif scale is not None or shift is not None:
            raise ValueError(f"{type(self).__name__}: scale or shift is given, but there is no norm")
        result: Tensor = self.down(self._activation.product(operand, up, up, x.dtype))
        return result

    def extra_repr(self) -> str:
        return f"activation={self._activation.name}"


class MLP(_TwoProducts):
    """Computes down(activation(up(norm(x)))), each layer in its own `precision`.

    `norm` is an optional `nn.LayerNorm` or `nn.RMSNorm`. It and `up` lend their tensors and are not called.
    """

    def __init__(
        self, up: Linear, down: Linear, *, activation: str = "gelu_tanh", norm: nn.Module | None = None
    ) -> None:
        super().__init__(up, down, Activation(activation), norm)


class GatedMLP(_TwoProducts):
    """Like `MLP`, with activation(gate) * up between the products.

    The rows of `gate_up` are the gate's and then the up projection's, unless `up_first`; see `fourge.cat`.
    """

    def __init__(
        self,
        gate_up: Linear,
        down: Linear,
        *,
        activation: str = "silu",
        up_first: bool = False,
        norm: nn.Module | None = None,
    ) -> None:
        super().__init__(gate_up, down, Activation(activation, gated=True, up_first=up_first), norm)
