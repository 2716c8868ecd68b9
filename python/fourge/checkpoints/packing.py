"""Tells a weight's format from the types and shapes of its tensors, which all dialects trust first."""

import math
from functools import partial

import torch
from torch import Tensor

from fourge._shapes import matrices_of, tiled_bytes
from fourge.checkpoints.entry import Entry, Unpack, as_stored
from fourge.checkpoints.stored import Stored

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)

_FP4 = (torch.uint8, torch.float4_e2m1fn_x2)
_MX_BLOCK = 32
_TILE_ROWS = 128
_FP8_BLOCK = (128, 128)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _shaped(numbers: Stored | None, *shapes: tuple[int, ...]) -> Stored | None:
    """In the first of `shapes` that it fits, apart from dimensions of 1."""
    if numbers is None:
        return None
    if numbers.dtype not in FLOATS:
        raise numbers.error("must be float32, bfloat16 or float16")
    for shape in shapes:
        if numbers.shape == shape or _squeezed(numbers.shape) == _squeezed(shape):
            return numbers.view(shape=shape)
    raise numbers.error(f"must have the shape {' or '.join(str(list(shape)) for shape in shapes)}")


def attach(
    entry: Entry,
    global_scale: Stored | None = None,
    input_scale: Stored | None = None,
    smooth: Stored | None = None,
) -> Entry:
    stack = entry.shape[:-2]
    entry.global_scale = entry.global_scale or _shaped(global_scale, (), stack, entry.shape[:-1])
    entry.input_scale = _shaped(input_scale, (), stack)
    entry.smooth = _shaped(smooth, entry.shape[-1:])
    return entry


def layouts_that_fit(shape: tuple[int, ...], scales: Stored, block: int) -> list[str]:
    """Both, if the matrix fills whole tiles."""
    stack, rows = matrices_of(shape, len(shape) == 3)
    blocks, rest = divmod(shape[-1], block)
    linear = scales.shape == (*shape[:-1], blocks)
    # Producers shape tiles as the padded matrix, as rows of 16 bytes a tile, or not at all.
    widths = (scales.numel, (blocks + 3) // 4 * 4, (blocks + 3) // 4 * 16, tiled_bytes(rows, blocks))
    tiled = scales.numel == math.prod(stack) * tiled_bytes(rows, blocks) and scales.shape[-1] in widths
    return [] if rest else ["linear"] * linear + ["tiled"] * tiled


def weight_shape(codes: Stored) -> tuple[int, ...]:
    if len(codes.shape) not in (2, 3) or not codes.numel:
        raise codes.error("has scales, but is no matrix or stack of matrices")
    if codes.dtype not in (*_FP4, *FP8):
        raise codes.error("has scales, but holds neither FP4 nor FP8 codes, which is not supported")
    return codes.shape if codes.dtype in FP8 else (*codes.shape[:-1], 2 * codes.shape[-1])


def _repeated(codes: Stored, scales: Stored | None, inner: Unpack) -> tuple[Tensor, Tensor | None]:
    read_codes, read_scales = inner(codes, scales)
    assert read_scales is not None
    return read_codes, read_scales.repeat_interleave(2, dim=-1)


def block_scaled(
    name: str, codes: Stored, scales: Stored, format: str, layout: str = "linear", unpack: Unpack = as_stored
) -> Entry:
    shape = weight_shape(codes)
    if scales.dtype not in ((torch.float8_e4m3fn, torch.uint8) if format == "nvfp4" else EXPONENTS):
        raise scales.error(
            f"must be {'E4M3' if format == 'nvfp4' else 'E8M0'} or uint8, as {format}'s scales"
        )
    blocks = {"nvfp4": (16, 32), "mxfp4": (32, 16), "mxfp8": (32,)}[format][: 1 if layout == "tiled" else 2]
    block = next((block for block in blocks if layout in layouts_that_fit(shape, scales, block)), None)
    if block is None:
        raise scales.error(f"disagrees with {codes}, as {layout} scales of {format} in blocks of {blocks[0]}")
    if (format, block) == ("nvfp4", 32):  # ModelOpt's W4A8: each scale serves two of our blocks
        block, unpack = 16, partial(_repeated, inner=unpack)
    if layout == "tiled" and len(shape) == 3:
        if shape[1] % _TILE_ROWS:  # torchao tiles a stack as one matrix, and others each expert alone
            raise scales.error(f"has ambiguous tiles, since {shape[1]} rows an expert do not fill them")
        scales = scales.view(shape=(shape[0], scales.numel // shape[0]))
    scales = scales.view(torch.uint8)
    return Entry(
        name, shape, format, None, codes, block=block, scales=scales, scale_layout=layout, unpack=unpack
    )


def _spread(scales: Tensor, shape: torch.Size, block: tuple[int, int]) -> Tensor:
    """From one a block of several rows to one for each element of `shape`."""
    rows = scales.repeat_interleave(block[0], dim=-2)[..., : shape[-2], :]
    return rows.repeat_interleave(block[1], dim=-1)[..., : shape[-1]]


def _as_mxfp8(codes: Stored, scales: Stored | None, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    assert scales is not None
    exponents = scales.read()
    if scales.dtype in FLOATS:
        numbers, exponents = exponents.float(), exponents.to(torch.float8_e8m0fnu)
        if not torch.equal(exponents.float(), numbers):
            raise scales.error("is damaged: the configuration says that each scale is a power of two")
    shape = torch.Size((*codes.shape[:-1], codes.shape[-1] // _MX_BLOCK))
    return codes.read(), _spread(exponents.view(torch.uint8), shape, (block[0], block[1] // _MX_BLOCK))


def _as_bf16(codes: Stored, scales: Stored | None, block: tuple[int, int]) -> tuple[Tensor, None]:
    assert scales is not None
    numbers = (scales.view(torch.float8_e8m0fnu) if scales.dtype in EXPONENTS else scales).read().float()
    if not (numbers.isfinite().all() and (numbers >= 0).all()):
        raise scales.error("is damaged: a scale must be finite and not negative")
    values = codes.read().float()
    return values.mul_(_spread(numbers, values.shape, block)).bfloat16(), None


def eight_bit(
    name: str, codes: Stored, scales: Stored, block: tuple[int, ...] = (), powers_of_two: bool = False
) -> Entry:
    """FP8 with a scale for each matrix, row or `block`, or MXFP8.

    Blocks whose scales are powers of two are MXFP8 without loss. No QTensor holds any others, so those
    weights are expanded.
    """
    shape = weight_shape(codes)
    if scales.dtype in EXPONENTS and "linear" in layouts_that_fit(shape, scales, _MX_BLOCK):
        return block_scaled(name, codes, scales, "mxfp8")
    if len(block) != 2 or not all(isinstance(size, int) and 0 < size <= 1 << 16 for size in block):
        block = _FP8_BLOCK
    rows, columns = block
    grid = (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))
    whole = _squeezed(scales.shape) in ((), _squeezed(shape[:-2]), _squeezed(shape[:-1]))
    in_blocks = _squeezed(scales.shape) == _squeezed(grid) and len(scales.shape) >= len(grid)
    if scales.dtype in FLOATS and whole and not (in_blocks and math.prod(grid[-2:]) > 1):
        return attach(Entry(name, shape, "fp8", None, codes), scales)
    if not in_blocks or scales.dtype not in (*FLOATS, *EXPONENTS):
        raise scales.error(f"disagrees with {codes}: it scales neither rows nor blocks of {list(block)}")
    scales = scales.view(shape=grid)
    if (powers_of_two or scales.dtype in EXPONENTS) and columns % _MX_BLOCK == shape[-1] % _MX_BLOCK == 0:
        unpack: Unpack = partial(_as_mxfp8, block=(rows, columns))
        return Entry(name, shape, "mxfp8", None, codes, block=_MX_BLOCK, scales=scales, unpack=unpack)
    unpack = partial(_as_bf16, block=(rows, columns))
    return Entry(name, shape, None, torch.bfloat16, codes, scales=scales, unpack=unpack)
