"""An embedding over quantized rows."""

import torch
from torch import Tensor, nn

from fourge.nn.linear import Linear
from fourge.nn.quantized import QuantizedModule
from fourge.nn.rows import gather_rows
from fourge.qtensor import QTensor


class Embedding(QuantizedModule, nn.Embedding):  # type: ignore[override]
    """Looks up rows of `qweight`, `[num_embeddings, embedding_dim]`, and expands only those, to `dtype`."""

    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False

    def __init__(
        self, qweight: QTensor, *, padding_idx: int | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(qweight, dtype)
        self.num_embeddings, self.embedding_dim = qweight.shape
        self.padding_idx = padding_idx

    def forward(self, input: Tensor) -> Tensor:
        rows = gather_rows(self.qweight, input.flatten()).dequantize(self.dtype)
        return rows.view(*input.shape, self.embedding_dim)

    def tie(self, head: Linear) -> None:
        """Gives this embedding the weights of `head`. They stay one copy when the model moves or loads."""
        if (head.qweight.shape, head.format, head.block) != (self.qweight.shape, self.format, self.block):
            raise ValueError(f"tie: head holds {head.qweight}, but the embedding {self.qweight}")
        # PyTorch keeps parameters tied through a move, but not buffers, unless their table is shared.
        self._buffers = head._buffers

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"
