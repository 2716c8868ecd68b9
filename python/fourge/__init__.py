"""Fused NVFP4 and MXFP4 kernels for PyTorch, on NVIDIA GPUs and on CPUs."""

from fourge import nn
from fourge._library import native as _native
from fourge.conversion import ConversionReport, convert
from fourge.functional import linear, linear_configs
from fourge.qtensor import QTensor, cat, quantize, stack

__version__: str = _native.fourge_version().decode()

__all__ = [
    "ConversionReport",
    "QTensor",
    "cat",
    "convert",
    "linear",
    "linear_configs",
    "nn",
    "quantize",
    "stack",
]
