"""A linear layer over 4-bit weights."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from fourge._call import call
from fourge._library import linear_op
from fourge.functional import linear
from fourge.nn.weight_view import WeightView
from fourge.qtensor import QTensor, quantize


def _aligned(tensor: Tensor) -> Tensor:
    """A mapped file such as GPT-2's starts its tensors at odd addresses, which the kernels refuse."""
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


class Linear(nn.Module):
    """Computes activation(x @ qweight.T + bias) with `fourge.linear`, for inference.

    Args:
        qweight: Quantized weights, `[out_features, in_features]`. The layer shares their memory.
        bias: `[out_features]`. Casting the layer casts only this.
        precision: "w4a16", "w4a8" or "w4a4".
        activation: One of `fourge.linear`'s, fused into the product.
        dtype: The type that `weight` reports. The layer itself takes any that `fourge.linear` does.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        qweight: QTensor,
        bias: Tensor | None = None,
        *,
        precision: str = "w4a16",
        activation: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(qweight, QTensor) or len(qweight.shape) != 2:
            found = qweight if isinstance(qweight, QTensor) else f"a {type(qweight).__name__}"
            raise ValueError(f"Linear: qweight is {found}, but must be a QTensor [N, K]; see from_float")
        self.out_features, self.in_features = qweight.shape
        self.format, self.block = qweight.format, qweight.block
        self.precision, self.activation = precision, activation
        self.dtype = dtype or (torch.get_default_dtype() if bias is None else bias.dtype)
        # Padded scales of two formats can have one shape, so only the name stops them being mixed up.
        self._scales_name = f"scales_{self.format}_{self.block}"
        self.register_buffer("codes", qweight.codes)
        self.register_buffer(self._scales_name, qweight.scales)
        self.register_buffer("global_scale", qweight.global_scale.detach())
        if bias is not None:
            bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, requires_grad=False)
            bias.data = _aligned(bias.data)
        self.register_parameter("bias", bias)
        # A call without tokens refuses bad arguments now, and not in the middle of a model's first pass.
        with torch.no_grad():
            self.forward(torch.empty(0, self.in_features, dtype=self.dtype, device=qweight.device))

    @classmethod
    def from_float(
        cls,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        format: str = "nvfp4",
        precision: str = "w4a16",
        activation: str | None = None,
    ) -> Self:
        """Quantizes a plain `[out_features, in_features]` weight."""
        if not isinstance(weight, Tensor):
            raise ValueError(f"from_float: weight is a {type(weight).__name__}, but must be a tensor")
        qweight = quantize(_aligned(weight.detach()), format)
        return cls(qweight, bias, precision=precision, activation=activation, dtype=weight.dtype)

    @property
    def qweight(self) -> QTensor:
        """The layer's own storage: writing to its tensors changes the layer."""
        parts: dict[str, Tensor] = self._buffers  # type: ignore[assignment]
        return QTensor(
            parts["codes"], parts[self._scales_name], parts["global_scale"], self.format, self.block
        )

    @property
    def weight(self) -> Tensor:
        """The dequantized weight, read-only. Its shape, type and device cost nothing."""
        if torch.compiler.is_compiling():  # the compiler drops this unless the values are used
            return self.qweight.dequantize(self.dtype)
        return WeightView(self.qweight, self.dtype)

    def forward(self, input: Tensor) -> Tensor:
        if torch._C._is_any_autocast_enabled() or not isinstance(input, Tensor):
            return self._through_linear(input)
        # A plain call needs nothing of `linear` but its operator, and decoding is bound by the host.
        # Reading the tables directly avoids Module.__getattr__, which is slow beside a small product.
        parts, bias = self._buffers, self._parameters["bias"]
        result: Tensor = call(
            linear_op, input, None, None, None, 0,
            parts["codes"], parts[self._scales_name], parts["global_scale"], self.format, self.block,
            bias, self.activation, 1.0, self.precision, None, None, None,
        )  # fmt: skip
        return result

    def _through_linear(self, input: Tensor | QTensor) -> Tensor:
        result: Tensor = linear(
            input, self.qweight, self.bias, activation=self.activation, precision=self.precision
        )
        return result

    def _device(self) -> torch.device:
        return self.qweight.device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_but_keep_type(tensor: Tensor) -> Tensor:
            applied = fn(tensor)
            is_storage = any(tensor is buffer for buffer in self._buffers.values())
            return tensor.to(applied.device) if is_storage and applied.dtype != tensor.dtype else applied

        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self._device())).dtype
        super()._apply(move_but_keep_type, recurse)  # type: ignore[no-untyped-call]
        return self

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        options = f"{sizes}, bias={self.bias is not None}, format={self.format}, precision={self.precision}"
        return f"{options}, activation={self.activation}" if self.activation else options
