"""Fake kernels: the shapes of the operators' results, for torch.compile and the meta device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import register_fake

from fourge._library import device_number, native


def columns_of(codes: Tensor, format: str, block: int) -> int:
    """K, from the bytes that hold a row. The block of w4a8 is its whole row."""
    return block if format == "w4a8" else 2 * codes.shape[-1]


def matrices_of(shape: Sequence[int], stacked: bool) -> tuple[tuple[int, ...], int]:
    """`(E,)` for a stack or `()` for one matrix, and the rows in each."""
    return ((shape[0],), shape[1]) if stacked else ((), math.prod(shape[:-1]))


def tiled_bytes(rows: int, blocks: int) -> int:
    """The size of one matrix's block scales, in tiles of 128 rows by 4 blocks."""
    return (rows + 127) // 128 * ((blocks + 3) // 4) * 512


def _check_devices(operation: str, x: Tensor, **others: Tensor | None) -> None:
    # One meta tensor sends a call here, which would otherwise return uninitialized memory.
    for name, tensor in others.items():
        if tensor is not None and tensor.device != x.device:
            raise ValueError(f"{operation}: {name} is on {tensor.device}, but x is on {x.device}")


@register_fake("fourge::quantize")
def _quantize(
    x: Tensor, format: str, block: int, global_scale: Tensor | None, stacked: bool, per_row: bool
) -> tuple[Tensor, Tensor, Tensor]:
    _check_devices("quantize", x, global_scale=global_scale)
    stack, rows = matrices_of(x.shape, stacked)
    if format == "w4a8":
        row_bytes, scale_bytes = native.fourge_torch_w4a8_row_bytes(device_number(x.device), block), 0
    else:
        row_bytes, scale_bytes = x.shape[-1] // 2, tiled_bytes(rows, x.shape[-1] // block)
    computed = (*stack, rows) if per_row else stack
    return (
        x.new_empty((*x.shape[:-1], row_bytes), dtype=torch.uint8),
        x.new_empty((*stack, scale_bytes), dtype=torch.uint8),
        x.new_empty(computed if global_scale is None else (0,), dtype=torch.float32),
    )


@register_fake("fourge::dequantize")
def _dequantize(
    codes: Tensor, _scales: Tensor, _global_scale: Tensor, format: str, block: int, dtype: torch.dtype
) -> Tensor:
    return codes.new_empty((*codes.shape[:-1], columns_of(codes, format, block)), dtype=dtype)


@register_fake("fourge::tile_scales")
def _tile_scales(scales: Tensor, stacked: bool) -> Tensor:
    stack, rows = matrices_of(scales.shape, stacked)
    return scales.new_empty((*stack, tiled_bytes(rows, scales.shape[-1])))


@register_fake("fourge::linear_scales")
def _linear_scales(codes: Tensor, _scales: Tensor, _global_scale: Tensor, format: str, block: int) -> Tensor:
    return codes.new_empty((*codes.shape[:-1], columns_of(codes, format, block) // block))


@register_fake("fourge::linear")
def _linear(*arguments: Any) -> Tensor:
    x, _, _, x_format, _ = arguments[:5]
    w = arguments[5]
    bias, _, _, _, input_scale, out_dtype, _ = arguments[10:]
    _check_devices("linear", x, w=w, bias=bias, input_scale=input_scale)
    dtype = out_dtype or (x.dtype if x_format is None else torch.bfloat16)
    result: Tensor = x.new_empty((*x.shape[:-1], w.shape[-2]), dtype=dtype)
    return result
