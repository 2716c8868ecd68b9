"""A token on its way to another rank: one row of bytes with its values, scales, ids and weights."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from fourge.nn import Experts
from fourge.qtensor import QTensor, _assemble, _block_scales, _row_scales, quantize

# How a rank's experts round a token. Any other number is the bits of their one global scale in w4a4.
_NOT_ALIKE, _EIGHT_BITS = -1, -2


class Tokens(NamedTuple):
    """`[T, H]`, int32 `[T, k]` and fp32 `[T, k]`. A QTensor keeps its leading dimensions."""

    x: Tensor | QTensor
    ids: Tensor
    weights: Tensor


def rounding_of(experts: Experts, x: Tensor | QTensor) -> int:
    """If this is the same on all ranks, a token's owner can do their rounding before it is sent."""
    if isinstance(x, QTensor) or experts.precision == "w4a16":
        return _NOT_ALIKE
    if experts.precision == "w4a8":
        return _EIGHT_BITS
    # Behind a quantized x, h is bf16. In place of a finer type, that would flip too many of its codes.
    if experts.weights_on_input or x.dtype != torch.bfloat16:
        return _NOT_ALIKE
    given = experts.gate_up.input_scale
    scale, *others = [0.0] if given is None else given.unique().tolist()
    return _NOT_ALIKE if others or not scale >= 0 else int.from_bytes(struct.pack(">f", scale))


def rounded(x: Tensor | QTensor, roundings: set[int], gate_up: QTensor) -> Tensor | QTensor:
    rounding, *others = roundings
    if others or rounding == _NOT_ALIKE or isinstance(x, QTensor):
        return x
    if rounding == _EIGHT_BITS:
        return quantize(x, "w4a8")
    (scale,) = struct.unpack(">f", rounding.to_bytes(4))
    return quantize(x, gate_up.format, scale or None, per_row=not scale, block=gate_up.block)


def _fields(tokens: Tokens) -> list[Tensor]:
    x, ids, weights = tokens
    parts = [x] if isinstance(x, Tensor) else [x.codes, _block_scales(x), _row_scales(x)[..., None]]
    return [*(part.reshape(len(ids), part.shape[-1]) for part in parts), ids, weights]


class Layout:
    """Packs one rank's tokens, and unpacks those of any rank with the same types and widths."""

    def __init__(self, tokens: Tokens) -> None:
        self._x, self._fields = tokens.x, _fields(tokens)
        # Each field starts at a multiple of 4 bytes, so that it can be viewed in its own type.
        self._sizes = [-(-field.shape[1] * field.itemsize // 4) * 4 for field in self._fields]

    def _views(self, rows: Tensor) -> list[Tensor]:
        parts = zip(rows.split(self._sizes, dim=1), self._fields, strict=True)
        return [part.view(field.dtype)[:, : field.shape[1]] for part, field in parts]

    def pack(self) -> Tensor:
        first = self._fields[0]
        rows = first.new_zeros(len(first), sum(self._sizes), dtype=torch.uint8)
        for view, field in zip(self._views(rows), self._fields, strict=True):
            view.copy_(field)
        return rows

    def unpack(self, rows: Tensor) -> Tokens:
        values, *scales, ids, weights = (view.contiguous() for view in self._views(rows))
        if isinstance(self._x, Tensor):
            return Tokens(values, ids, weights)
        return Tokens(_assemble(self._x, values, scales[0], scales[1].flatten(), False), ids, weights)
