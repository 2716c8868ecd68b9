"""Seeded inputs. They are drawn on the CPU, so that a failure on a GPU can be studied without one."""

import contextlib
import ctypes
import dataclasses
import functools

import torch

import fourge
import reference

FORMATS = {"nvfp4": ("nvfp4", 16), "mxfp4": ("mxfp4", 32), "mxfp4/16": ("mxfp4", 16)}
EIGHT_BIT = {
    "fp8": ("fp8", "e4m3"),
    "fp8/e5m2": ("fp8", "e5m2"),
    "mxfp8": ("mxfp8", "e4m3"),
    "mxfp8/e5m2": ("mxfp8", "e5m2"),
}
PRECISIONS = ("w4a16", "w4a8", "w4a4")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
UNIT_SCALE = {"nvfp4": 0x38, "mxfp4": 127}

LIBC = ctypes.CDLL(None)
M_PERTURB = -6


def gaussian(device, *shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).to(device)


def heavy_tailed(device, *shape, dtype=torch.bfloat16, seed=1):
    normal, spread = gaussian("cpu", 2, *shape, dtype=torch.float32, seed=seed)
    return (normal * (0.5 * spread).exp()).to(dtype).to(device)


def random_bytes(device, *shape, low=0, high=256, seed=2):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=generator).to(device)


def quantized(x, format="nvfp4", **options):
    """`format` is a key of FORMATS or EIGHT_BIT, or "w4a8"."""
    if format in EIGHT_BIT:
        return fourge.quantize(x, EIGHT_BIT[format][0], element=EIGHT_BIT[format][1], **options)
    name, block = FORMATS.get(format, (format, None))
    return fourge.quantize(x, name, block=block, **options)


def operand(x, kind, **options):
    """`kind` is a plain type, or a format that `quantized` takes."""
    return x.to(kind) if isinstance(kind, torch.dtype) else quantized(x, kind, **options)


def column_major(x):
    if isinstance(x, fourge.QTensor):
        return dataclasses.replace(x, codes=column_major(x.codes))
    return x.mT.contiguous().mT


def is_four_bit(x):
    return isinstance(x, fourge.QTensor) and x.format in ("nvfp4", "mxfp4")


def is_eight_bit(x):
    return isinstance(x, fourge.QTensor) and x.format in ("fp8", "mxfp8")


def is_plain(x, dtype):
    return isinstance(x, torch.Tensor) and x.dtype == dtype


@functools.cache
def weights(device, *shape, format="nvfp4", per_row=False):
    """Shared between tests, so not to be written to."""
    return operand(heavy_tailed(device, *shape) / 16, format, per_row=per_row, stacked=len(shape) == 3)


def from_parts(codes, scales, global_scale=None, format="nvfp4", **options):
    name, block = FORMATS[format]
    return fourge.QTensor.from_parts(codes, scales, global_scale, format=name, block=block, **options)


def constant_weights(device, n=64, k=64, *, format="nvfp4", code=0x22, scale=None, global_scale=None):
    """Every weight is 1 by default. `scale` is one byte, or one for each row."""
    name, block = FORMATS[format]
    scale = torch.tensor(UNIT_SCALE[name] if scale is None else scale, dtype=torch.uint8, device=device)
    codes = torch.full((n, k // 2), code, dtype=torch.uint8, device=device)
    return from_parts(codes, scale.reshape(-1, 1).expand(n, k // block), global_scale, format)


def ones(device, m=1, k=64, dtype=torch.bfloat16):
    return torch.ones(m, k, dtype=dtype, device=device)


def shifted(tensor, elements):
    """The same values, this many elements past an aligned address."""
    return tensor.new_empty(tensor.numel() + elements)[elements:].view(tensor.shape).copy_(tensor)


def strided_copies(x):
    """The matrix `x` in other layouts, among NaNs that nothing may read."""
    m, k = x.shape

    def among_nans(*shape):
        return x.new_full(shape, torch.nan)

    return {
        "aligned gaps between rows": among_nans(m, k + 64)[:, :k].copy_(x),
        "odd gaps between rows": among_nans(m, k + 3)[:, 1 : k + 1].copy_(x),
        "gaps between columns": among_nans(m, 2 * k)[:, ::2].copy_(x),
        "column-major": column_major(x),
        "unaligned": shifted(x, 1),
    }


def with_dirty_padding(q):
    scales = reference.tile(q.linear_scales(), padding=0xFF)
    return fourge.QTensor.from_parts(
        q.codes, scales, q.global_scale, format=q.format, block=q.block, scale_layout="tiled"
    )


@contextlib.contextmanager
def dirty_memory():
    """Fills results and scratch with 0xFF or NaN: by glibc on a CPU, by deterministic mode on a GPU."""
    LIBC.mallopt(M_PERTURB, 0x100)  # Fills with the complement of the low byte.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        LIBC.mallopt(M_PERTURB, 0)


def broadcasts(device, batch, tokens, width):
    """Tensors that broadcast against `[batch, tokens, width]`, as diffusion transformers pass them."""

    def draw(*shape, dtype=torch.bfloat16):
        return gaussian(device, *shape, dtype=dtype, seed=7)

    return {
        "one row": draw(width, dtype=torch.float32),
        "per sample": draw(batch, 1, width),
        "per token": draw(batch, tokens, width, dtype=torch.float16),
        "per position": draw(tokens, width),
        "one number a sample": draw(batch, 1, 1),
        "a chunk of six per sample": draw(batch, 6 * width).chunk(6, dim=1)[4][:, None],
        "a chunk of six per token": draw(batch, tokens, 6, width)[:, :, 1],
    }
