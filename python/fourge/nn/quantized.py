"""The storage that quantized layers have in common."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from fourge.nn.weight_view import WeightView
from fourge.qtensor import QTensor


class QuantizedModule(nn.Module):
    """Holds a quantized matrix as buffers, which move with the module but keep their types."""

    def __init__(self, qweight: QTensor, dtype: torch.dtype | None) -> None:
        nn.Module.__init__(self)  # the PyTorch layer that a subclass stands for would allocate a weight
        if not isinstance(qweight, QTensor) or len(qweight.shape) != 2:
            found = qweight if isinstance(qweight, QTensor) else f"a {type(qweight).__name__}"
            raise ValueError(
                f"{type(self).__name__}: qweight is {found}, but must be a QTensor [N, K]; "
                "see fourge.quantize and Linear.from_float"
            )
        self.format, self.block = qweight.format, qweight.block
        self.dtype = dtype or torch.get_default_dtype()
        # Padded scales of two formats can have one shape, so only the name stops them being mixed up.
        self._scales_name = f"scales_{self.format}_{self.block}"
        self.register_buffer("codes", qweight.codes)
        self.register_buffer(self._scales_name, qweight.scales)
        self.register_buffer("global_scale", qweight.global_scale.detach())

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
