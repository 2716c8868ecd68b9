"""Takes rows of a quantized matrix, where `QTensor.narrow` would untile all of its scales."""

import torch
from torch import Tensor

from fourge._call import call
from fourge._library import tile_scales_op
from fourge._shapes import tiled_bytes
from fourge.qtensor import QTensor

_TILE_ROWS = 128


def _blocks(q: QTensor) -> int:
    return q.shape[-1] // q.block if q.block else 0


def row_range(q: QTensor, start: int, count: int) -> QTensor:
    """Shares the memory of `q` if the rows start a tile of scales, and is a copy otherwise."""
    if q.block and start % _TILE_ROWS:
        return q.narrow(0, start, count)
    scales = q.scales.narrow(0, tiled_bytes(start, _blocks(q)), tiled_bytes(count, _blocks(q)))
    scale = q.global_scale.narrow(0, start, count) if q.global_scale.dim() else q.global_scale
    return QTensor(q.codes.narrow(0, start, count), scales, scale, q.format, q.block)


def gather_rows(q: QTensor, rows: Tensor) -> QTensor:
    """A copy of the rows with these one-dimensional indices."""
    codes = q.codes.view(torch.uint8).index_select(0, rows).view(q.codes.dtype)
    scale = q.global_scale.index_select(0, rows) if q.global_scale.dim() else q.global_scale
    scales = q.scales
    if blocks := _blocks(q):
        tiles = scales.view(-1, (blocks + 3) // 4, 32, 4, 4)
        linear = tiles[rows // _TILE_ROWS, :, rows % 32, rows % _TILE_ROWS // 32].flatten(1)[:, :blocks]
        scales = call(tile_scales_op, linear.contiguous(), False)
    return QTensor(codes, scales, scale, q.format, q.block)
