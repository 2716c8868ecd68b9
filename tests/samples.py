"""Seeded inputs. They are drawn on the CPU, so that a failure on a GPU can be studied without one."""

import contextlib
import ctypes
import functools

import torch

import fourge
import reference

FORMATS = {"nvfp4": ("nvfp4", 16), "mxfp4": ("mxfp4", 32), "mxfp4/16": ("mxfp4", 16)}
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
    """`format` is a key of FORMATS, or "w4a8"."""
    name, block = FORMATS.get(format, (format, None))
    return fourge.quantize(x, name, block=block, **options)


@functools.cache
def weights(device, *shape, format="nvfp4", per_row=False):
    """Shared between tests, so not to be written to."""
    return quantized(heavy_tailed(device, *shape) / 16, format, per_row=per_row, stacked=len(shape) == 3)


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
        "column-major": x.t().contiguous().t(),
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
