"""Turns the scales and blocks that callers give into what the operators take."""

import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from fourge._shapes import EIGHT_BIT, matrices_of

# The first is the default. FP8 has no blocks.
BLOCKS = {"nvfp4": (16,), "mxfp4": (32, 16), "mxfp8": (32,), "fp8": (0,)}

_SMALLEST_FP32 = 2.0**-149
_LARGEST_FP32 = torch.finfo(torch.float32).max


def block_of(operation: str, format: str, block: int | None, argument: str = "format") -> int:
    if format not in BLOCKS:
        formats = "nvfp4, mxfp4, mxfp8, fp8" + ("" if operation == "from_parts" else ", w4a8")
        raise ValueError(f"{operation}: {argument} is {format!r}, but must be one of {formats}")
    if block is not None and block not in BLOCKS[format]:
        sizes = " or ".join(str(size) for size in BLOCKS[format])
        blocks = "no blocks" if format == "fp8" else f"blocks of {sizes}"
        raise ValueError(f"{operation}: block is {block}, but {format} has {blocks}")
    return block or BLOCKS[format][0]


def check_element(operation: str, format: str, element: str | None) -> None:
    elements = ("e4m3", "e5m2") if format in EIGHT_BIT else () if format == "w4a8" else ("e2m1",)
    if element is not None and element not in elements:
        allowed = " or ".join(elements) or "its own"
        raise ValueError(f"{operation}: element is {element!r}, but {format} has {allowed}")


def scale_tensor(label: str, scale: Tensor | float, device: torch.device, *, may_be_zero: bool) -> Tensor:
    """An fp32 tensor. A number is checked here, since a GPU cannot refuse it without stalling."""
    if isinstance(scale, Tensor):
        return scale.float()
    if not isinstance(scale, numbers.Real):
        raise ValueError(f"{label} is a {type(scale).__name__}, but must be a number or a tensor")
    if not ((0 if may_be_zero else _SMALLEST_FP32) <= scale <= _LARGEST_FP32):
        rule = "finite and not negative" if may_be_zero else "positive and finite"
        raise ValueError(f"{label} is {scale}, but must be {rule} in fp32")
    return torch.full((), scale, dtype=torch.float32, device=device)


def result_scale(given: Tensor | None, computed: Tensor) -> Tensor:
    """A new QTensor's global scale. An operator computes an empty one if it is given one."""
    if given is None:
        return computed
    # The sum adds nothing, but leads backward to the refusal.
    return given + computed.sum() if computed.requires_grad else given


def shaped_global_scale(label: str, scale: Tensor, shape: Sequence[int], stacked: bool) -> Tensor:
    """`scale` as `[]`, `[rows]`, `[E]` or `[E, N]`. Per row, it may also come in the rows' own shape."""
    stack, rows = matrices_of(shape, stacked)
    given = tuple(scale.shape)
    if given in ((*stack, rows), (*shape[:-1], 1)) or (len(shape) > 1 and given == tuple(shape[:-1])):
        return scale.reshape(*stack, rows).contiguous()
    if given == stack:
        return scale.contiguous()
    if scale.numel() == 1:
        return scale.reshape(())
    allowed = f"[], [{shape[0]}] or [{shape[0]}, {rows}]" if stacked else f"[] or [{rows}]"
    raise ValueError(f"{label} is {list(given)}, but for {list(shape)} must be {allowed}")
