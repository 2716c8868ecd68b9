"""Fused NVFP4 and MXFP4 kernels for PyTorch, on NVIDIA GPUs and on CPUs."""

from fourge import distributed, migration, nn
from fourge._library import native as _native
from fourge.checkpoints import load_weights, save_pretrained
from fourge.conversion import ConversionReport, convert
from fourge.experts import moe, moe_down, route
from fourge.functional import gated_linear, linear
from fourge.integrations import from_pretrained
from fourge.norms import layer_norm, rms_norm
from fourge.plans import (
    Plan,
    linear_configs,
    moe_configs,
    plan_gated_linear,
    plan_linear,
    plan_moe,
    plan_moe_down,
)
from fourge.qtensor import QTensor, cat, quantize, stack

__version__: str = _native.fourge_version().decode()

__all__ = [
    "ConversionReport",
    "Plan",
    "QTensor",
    "cat",
    "convert",
    "distributed",
    "from_pretrained",
    "gated_linear",
    "layer_norm",
    "linear",
    "linear_configs",
    "load_weights",
    "migration",
    "moe",
    "moe_configs",
    "moe_down",
    "nn",
    "plan_gated_linear",
    "plan_linear",
    "plan_moe",
    "plan_moe_down",
    "quantize",
    "rms_norm",
    "route",
    "save_pretrained",
    "stack",
]
