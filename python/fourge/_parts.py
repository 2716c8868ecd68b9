"""Checks a checkpoint's codes and scales, and brings them into our order, for `QTensor.from_parts`."""

import torch
from torch import Tensor

from fourge._call import call
from fourge._library import tile_scales_op
from fourge._shapes import EIGHT_BIT, matrices_of, tiled_bytes

_ELEMENT_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def _as_bytes(name: str, tensor: Tensor, own_dtype: torch.dtype) -> Tensor:
    if tensor.dtype not in (torch.uint8, own_dtype):
        raise ValueError(f"from_parts: {name} is {tensor.dtype}, but must be torch.uint8 or {own_dtype}")
    return tensor.detach().view(torch.uint8)


def adopted_codes(codes: Tensor, format: str, element: str | None, high_nibble_first: bool) -> Tensor:
    if codes.dim() not in (2, 3):
        row = "K" if format in EIGHT_BIT else "K/2"
        raise ValueError(f"from_parts: codes is {list(codes.shape)}, but must be [N, {row}] or [E, N, {row}]")
    if format not in EIGHT_BIT:
        codes = _as_bytes("codes", codes, torch.float4_e2m1fn_x2).contiguous()
        return (codes << 4).bitwise_or_(codes >> 4) if high_nibble_first else codes
    if high_nibble_first:
        raise ValueError(f"from_parts: high_nibble_first is True, but {format} has one element a byte")
    dtype = _ELEMENT_DTYPES[element or ("e5m2" if codes.dtype == torch.float8_e5m2 else "e4m3")]
    return _as_bytes("codes", codes, dtype).view(dtype)


def adopted_scales(
    scales: Tensor | None, layout: str, codes: Tensor, shape: list[int], format: str, block: int
) -> Tensor:
    """The block scales in tiles."""
    stacked = len(shape) == 3
    matrices, rows = matrices_of(shape, stacked)
    if layout not in ("linear", "tiled"):
        raise ValueError(f"from_parts: scale_layout is {layout!r}, but must be 'linear' or 'tiled'")
    if format == "fp8":
        if scales is not None and scales.numel():
            raise ValueError(f"from_parts: scales is {list(scales.shape)}, but fp8 has only a global scale")
        return codes.new_empty((*matrices, 0), dtype=torch.uint8)
    if scales is None:
        raise ValueError(f"from_parts: scales is None, but {format} has block scales")
    scales = _as_bytes("scales", scales, torch.float8_e4m3fn if format == "nvfp4" else torch.float8_e8m0fnu)
    blocks = shape[-1] // block
    if layout == "linear":
        expected = [*shape[:-1], blocks]
        if list(scales.shape) == expected:
            tiled: Tensor = call(tile_scales_op, scales, stacked)
            return tiled
    else:
        expected = [*matrices, tiled_bytes(rows, blocks)]
        if scales.numel() == torch.Size(expected).numel():
            return scales.contiguous().view(expected)
    raise ValueError(
        f"from_parts: scales is {list(scales.shape)}, but {shape} in blocks of {block} "
        f"has {layout} scales of {expected}"
    )


def reciprocal(divisor: Tensor) -> Tensor:
    scale = divisor.reciprocal()
    if not divisor.is_meta and (overflows := scale.flatten().isinf().nonzero()).numel():
        index = int(overflows[0])
        raise ValueError(
            f"from_parts: global_scale is {float(divisor.flatten()[index])} at index {index}, "
            "but with global_divides it must have a finite reciprocal"
        )
    return scale
