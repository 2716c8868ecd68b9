"""The arguments of the operators of linear and of the experts, for the calls and for their plans."""

import math
from typing import Any

import torch
from torch import Tensor

from fourge._call import check_given
from fourge._result import result_arguments
from fourge._scales import scale_tensor
from fourge.qtensor import QTensor, as_operand

_AUTOCAST_INPUTS = (torch.float32, torch.float16, torch.bfloat16)

NO_GATE = (False, None, False, math.inf, 1.0, 0.0)


def gate_arguments(
    interleave: int | None, up_first: bool, clamp: float | None, gate_alpha: float, up_offset: float
) -> tuple[Any, ...]:
    return True, interleave, up_first, math.inf if clamp is None else clamp, gate_alpha, up_offset


def _check_operand(operation: str, name: str, operand: object) -> None:
    if not isinstance(operand, (Tensor, QTensor)):
        raise ValueError(
            f"{operation}: {name} is a {type(operand).__name__}, but must be a tensor or a QTensor"
        )


def _check_out_dtype(operation: str, out: object, out_dtype: torch.dtype | None) -> None:
    if isinstance(out, Tensor) and out_dtype not in (None, out.dtype):
        raise ValueError(f"{operation}: out is {out.dtype}, but out_dtype is {out_dtype}")


def _input_scale(label: str, scale: Tensor | float, w: Tensor | QTensor) -> Tensor:
    return scale_tensor(label, scale, w.device, may_be_zero=True)


def _cast(operand: Any, dtype: torch.dtype) -> Any:
    return operand.to(dtype) if isinstance(operand, Tensor) and operand.dtype in _AUTOCAST_INPUTS else operand


def _autocast_dtype(w: Tensor | QTensor) -> torch.dtype | None:
    kind = "cuda" if w.device.type == "cuda" else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def new_preactivation(
    x: Tensor | QTensor, w: Tensor | QTensor, out_dtype: torch.dtype | None, out: Tensor | QTensor | None
) -> Tensor:
    """Room for Z, in the output type."""
    _check_operand("gated_linear", "x", x)
    _check_operand("gated_linear", "w", w)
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
    _check_operand(operation, "x", x)
    _check_operand(operation, "w", w)
    _check_out_dtype(operation, out, out_dtype)
    if torch._C._is_any_autocast_enabled() and (dtype := _autocast_dtype(w)):
        x, w, out_dtype = _cast(x, dtype), _cast(w, dtype), out_dtype or dtype
    if input_scale is not None:
        input_scale = _input_scale(f"{operation}: input_scale", input_scale, w)
    rows, stacked = _weight_rows(w)
    result = result_arguments(operation, x, rows // 2 if gated else rows, stacked, out_format, out_scale, out)
    options = bias, activation, alpha, precision, input_scale, out_dtype, config
    epilogue = smooth, residual, residual_gate, preactivation_out, amax
    return *as_operand(x), *as_operand(w), *options, *gate, *epilogue, *result


def moe_arguments(
    x: Tensor | QTensor,
    gate_up: QTensor,
    down: QTensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str | None,
    gated: bool,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    precision: str,
    gate_up_input_scale: Tensor | float | None,
    down_input_scale: Tensor | float | None,
    weights_on_input: bool,
    expert_counts: Tensor | None,
    out: Tensor | None,
    interleave: int | None,
    up_first: bool,
    clamp: float | None,
    gate_alpha: float,
    up_offset: float,
    residual: Tensor | None,
    out_dtype: torch.dtype | None,
    config: str | None,
) -> tuple[Any, ...]:
    """From `moe`'s own parameters."""
    _check_mixture("moe", "x", x, down, expert_ids, expert_weights, out, out_dtype)
    _check_operand("moe", "gate_up", gate_up)
    gate = gate_arguments(interleave, up_first, clamp, gate_alpha, up_offset)
    if not gated:
        if gate[1:] != NO_GATE[1:]:
            raise ValueError(
                "moe: gated is False, but interleave, up_first, clamp, gate_alpha and up_offset need a gate"
            )
        gate = NO_GATE
    if torch._C._is_any_autocast_enabled() and (dtype := _autocast_dtype(down)):
        x, out_dtype = _cast(x, dtype), out_dtype or dtype
    if gate_up_input_scale is not None:
        gate_up_input_scale = _input_scale("moe: gate_up_input_scale", gate_up_input_scale, gate_up)
    if down_input_scale is not None:
        down_input_scale = _input_scale("moe: down_input_scale", down_input_scale, down)
    return (
        *as_operand(x), *as_operand(gate_up), gate_up_input_scale, *as_operand(down), down_input_scale,
        expert_ids, expert_weights, activation, precision, out_dtype, config, out, *gate,
        gate_up_bias, down_bias, weights_on_input, residual, expert_counts,
    )  # fmt: skip


def moe_down_arguments(
    gate: Tensor | QTensor,
    up: Tensor | None,
    down: QTensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str | None,
    precision: str,
    input_scale: Tensor | float | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    config: str | None,
) -> tuple[Any, ...]:
    """From `moe_down`'s own parameters."""
    _check_mixture("moe_down", "gate", gate, down, expert_ids, expert_weights, out, out_dtype)
    if torch._C._is_any_autocast_enabled() and (dtype := _autocast_dtype(down)):
        gate, up, out_dtype = _cast(gate, dtype), _cast(up, dtype), out_dtype or dtype
    if input_scale is not None:
        input_scale = _input_scale("moe_down: input_scale", input_scale, down)
    return (
        *as_operand(gate), up, *as_operand(down), input_scale,
        expert_ids, expert_weights, activation, precision, out_dtype, config, out,
    )  # fmt: skip


def _check_mixture(
    operation: str,
    input_name: str,
    input: object,
    down: object,
    expert_ids: object,
    expert_weights: object,
    out: object,
    out_dtype: torch.dtype | None,
) -> None:
    _check_operand(operation, input_name, input)
    _check_operand(operation, "down", down)
    check_given(operation, "expert_ids", expert_ids)
    check_given(operation, "expert_weights", expert_weights)
    _check_out_dtype(operation, out, out_dtype)


def _weight_rows(w: Tensor | QTensor) -> tuple[int, bool]:
    """N, and whether `w` is a stack. The operator refuses a `w` that has no rows."""
    shape = w.codes.shape if isinstance(w, QTensor) else w.shape
    return shape[-2] if len(shape) > 1 else 0, len(shape) == 3
