"""The fused operations. Their arguments are checked in C++, so that a call costs little here."""

import itertools

import torch
from torch import Tensor

from fourge._call import call
from fourge._library import device_number, linear_op, native
from fourge._scales import scale_tensor
from fourge.qtensor import QTensor, as_operand

_AUTOCAST_INPUTS = (torch.float32, torch.float16, torch.bfloat16)


def linear(
    x: Tensor | QTensor,
    w: QTensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    alpha: float = 1.0,
    precision: str = "w4a16",
    input_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    config: str | None = None,
) -> Tensor:
    """Returns activation(alpha * x @ w.T + bias), computed in fp32 and rounded once.

    Args:
        x: `[..., K]` in bf16, fp16 or fp32, or a QTensor, which is multiplied as it stands.
            With a stacked `w` it is `[E, M, K]`.
        w: NVFP4 or MXFP4 weights, `[N, K]` or `[E, N, K]`.
        bias: `[N]`, or `[E, N]` for a stack.
        activation: "gelu_tanh", "gelu", "silu", "relu" or "relu2".
        alpha: Multiplies the product, but not the bias.
        precision: "w4a16" uses `x` as given; "w4a8" rounds it to 8 bits, "w4a4" to the format of `w`.
        input_scale: The global scale of `x` in w4a4. Without it, or if it is zero, NVFP4 takes one per token.
        out_dtype: By default the type of `x`, bf16 for a QTensor, or autocast's type.
        config: Forces one of `linear_configs`, for tests and tuning.
    """
    if not isinstance(w, QTensor):
        raise ValueError(f"linear: w is a {type(w).__name__}, but must be a QTensor; see fourge.quantize")
    kind = "cuda" if w.codes.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        out_dtype = out_dtype or dtype
        x = x.to(dtype) if isinstance(x, Tensor) and x.dtype in _AUTOCAST_INPUTS else x
    if input_scale is not None:
        input_scale = scale_tensor("linear: input_scale", input_scale, w.device, may_be_zero=True)
    options = activation, alpha, precision, input_scale, out_dtype, config
    result: Tensor = call(linear_op, *as_operand(x), *as_operand(w), bias, *options)
    return result


def linear_configs(device: torch.device | str = "cpu") -> list[str]:
    """The kernels that `linear` has for a device, by the names that `config` takes."""
    number = device_number(torch.device(device))
    names = (native.fourge_linear_config(number, index) for index in itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]
