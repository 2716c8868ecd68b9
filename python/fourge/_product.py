"""The arguments of a product's operators, for the calls and for their plans."""

import math
from typing import Any

import torch
from torch import Tensor

from fourge._result import result_arguments
from fourge._scales import scale_tensor
from fourge.qtensor import QTensor, as_operand

_AUTOCAST_INPUTS = (torch.float32, torch.float16, torch.bfloat16)

NO_GATE = (False, None, False, math.inf, 1.0, 0.0)


def gate_arguments(
    interleave: int | None, up_first: bool, clamp: float | None, gate_alpha: float, up_offset: float
) -> tuple[Any, ...]:
    return True, interleave, up_first, math.inf if clamp is None else clamp, gate_alpha, up_offset


def _check_operands(operation: str, x: object, w: object) -> None:
    for name, operand in (("x", x), ("w", w)):
        if not isinstance(operand, (Tensor, QTensor)):
            raise ValueError(
                f"{operation}: {name} is a {type(operand).__name__}, but must be a tensor or a QTensor"
            )


def _cast(operand: Tensor | QTensor, dtype: torch.dtype) -> Tensor | QTensor:
    return operand.to(dtype) if isinstance(operand, Tensor) and operand.dtype in _AUTOCAST_INPUTS else operand


def _autocast_dtype(w: Tensor | QTensor) -> torch.dtype | None:
    kind = "cuda" if w.device.type == "cuda" else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def new_preactivation(
    x: Tensor | QTensor, w: Tensor | QTensor, out_dtype: torch.dtype | None, out: Tensor | QTensor | None
) -> Tensor:
    """Room for Z, in the output type."""
    _check_operands("gated_linear", x, w)
    dtype = out.dtype if isinstance(out, Tensor) else out_dtype or _autocast_dtype(w)
    dtype = dtype or (x.dtype if isinstance(x, Tensor) else torch.bfloat16)
    return torch.empty((*x.shape[:-1], _weight_rows(w)[0]), dtype=dtype, device=x.device)


def product_arguments(
    gate: tuple[Any, ...],
    preactivation_out: Tensor | None,
    x: Tensor | QTensor,
    w: Tensor | QTensor,
    bias: Tensor | None,
    activation: str | None,
    alpha: float,
    precision: str,
    input_scale: Tensor | float | None,
    smooth: Tensor | None,
    residual: Tensor | None,
    residual_gate: Tensor | None,
    out_dtype: torch.dtype | None,
    out_format: str | None,
    out_scale: Tensor | float | None,
    amax: Tensor | None,
    out: Tensor | QTensor | None,
    config: str | None,
) -> tuple[Any, ...]:
    """For the fused operators. After `preactivation_out` come `linear`'s own parameters."""
    gated = gate[0]
    operation = "gated_linear" if gated else "linear"
    _check_operands(operation, x, w)
    if isinstance(out, Tensor) and out_dtype not in (None, out.dtype):
        raise ValueError(f"{operation}: out is {out.dtype}, but out_dtype is {out_dtype}")
    if torch._C._is_any_autocast_enabled() and (dtype := _autocast_dtype(w)):
        x, w, out_dtype = _cast(x, dtype), _cast(w, dtype), out_dtype or dtype
    if input_scale is not None:
        input_scale = scale_tensor(f"{operation}: input_scale", input_scale, w.device, may_be_zero=True)
    rows, stacked = _weight_rows(w)
    result = result_arguments(operation, x, rows // 2 if gated else rows, stacked, out_format, out_scale, out)
    options = bias, activation, alpha, precision, input_scale, out_dtype, config
    epilogue = smooth, residual, residual_gate, preactivation_out, amax
    return *as_operand(x), *as_operand(w), *options, *gate, *epilogue, *result


def _weight_rows(w: Tensor | QTensor) -> tuple[int, bool]:
    """N, and whether `w` is a stack. The operator refuses a `w` that has no rows."""
    shape = w.codes.shape if isinstance(w, QTensor) else w.shape
    return shape[-2] if len(shape) > 1 else 0, len(shape) == 3
