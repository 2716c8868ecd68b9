"""NVIDIA's ModelOpt: `weight`, `weight_scale` and `weight_scale_2`."""

import fnmatch
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from fourge._library import transpose_bytes_op
from fourge.checkpoints import packing
from fourge.checkpoints.dialects import deepseek
from fourge.checkpoints.dialects.weight_scale import Layer, Order, layers_of, settle_order
from fourge.checkpoints.entry import Entry, Unpack
from fourge.checkpoints.source import Settings, Source
from fourge.checkpoints.stored import Stored

NAME = "modelopt"

# The formats of weights and of activations.
_ALGORITHMS = {
    "NVFP4": ("nvfp4", "nvfp4"),
    "NVFP4_AWQ": ("nvfp4", "nvfp4"),
    "W4A16_NVFP4": ("nvfp4", None),
    "W4A8_NVFP4_FP8": ("nvfp4", "fp8"),
    "MXFP4": ("mxfp4", "mxfp4"),
    "W4A16_MXFP4": ("mxfp4", None),
    "W4A8_MXFP4_FP8": ("mxfp4", "fp8"),
    "MXFP8": ("mxfp8", "mxfp8"),
    "FP8": ("fp8", "fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8", "fp8"),
    "FP8_PB_WO": (None, None),
}
# These models multiply by their stacks from the left, and ModelOpt leaves them so.
_TRANSPOSED_MODELS = ("llama4", "llama4_text", "gpt_oss")
_BAND_ROWS = 512


def matches(source: Source) -> bool:
    return bool(source.ending("weight_scale", "weight_scale_2")) or bool(_recipe(source))


def _recipe(source: Source) -> Settings:
    is_own = source.method.startswith(NAME) or "quant_algo" in source.quantization.values
    own = source.quantization if is_own else None
    found = own or source.sidecar or source.header("quantization_config")
    return found.section("quantization") or found


def _algorithm(recipe: Settings) -> str:
    algorithm = (recipe.get("quant_algo", str) or recipe.get("quant_type", str)).upper()
    if algorithm not in (*_ALGORITHMS, "MIXED_PRECISION", ""):
        raise recipe.error(f"the algorithm {algorithm!r} is not supported")
    return algorithm


def _algorithm_of(module: str, by_layer: dict[str, str], default: str) -> str:
    """A key may also name a whole container of experts."""
    while by_layer and module and module not in by_layer:
        module = module.rpartition(".")[0]
    return by_layer.get(module, default)


def _swapped(tensor: Stored) -> Stored:
    return tensor.view(shape=(*tensor.shape[:-2], tensor.shape[-1], tensor.shape[-2]))


def _read_transposed(tensor: Stored) -> Tensor:
    """A few rows at a time, which stay in the cache until they are turned."""
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    _, columns, rows = tensor.shape
    stored = tensor.view(shape=(len(result) * rows, columns))
    band = torch.empty(min(rows, _BAND_ROWS), columns, dtype=torch.uint8, device="cpu")
    for expert, matrix in enumerate(result.view(torch.uint8)):
        for index, out in enumerate(matrix.split(_BAND_ROWS, dim=1)):
            start, count = expert * rows + index * _BAND_ROWS, out.shape[1]
            transpose_bytes_op(stored.narrow(range(start, start + count)).read_into(band[:count]), out)
    return result


def _transposed(codes: Stored, scales: Stored | None) -> tuple[Tensor, Tensor | None]:
    return _read_transposed(codes), scales and _read_transposed(scales)


def _upright(layer: Layer, model_type: str) -> tuple[Layer, Unpack | None]:
    """A transposed stack, described as `[E, N, K]`."""
    codes, scales = layer.codes, layer.scales
    if len(codes.shape) != 3:
        return layer, None
    if scales.dtype not in packing.FLOATS and len(scales.shape) == 3:
        if codes.shape[2] != scales.shape[2]:
            return layer, None
        return layer._replace(codes=_swapped(codes), scales=_swapped(scales)), _transposed
    if model_type not in _TRANSPOSED_MODELS:
        return layer, None
    if len(scales.shape) == 3 and scales.shape[1] != 1:
        raise scales.error("scales a transposed stack along its inputs, which is not supported")
    return layer._replace(codes=_swapped(codes)), _transposed


def entries(source: Source) -> Iterator[Entry]:
    recipe = _recipe(source)
    default = _algorithm(recipe)
    by_layer = {name: _algorithm(layer) for name, layer in recipe.sections("quantized_layers").items()}
    patterns = [*recipe.names("exclude_modules"), *recipe.names("ignore")]
    exact = set(patterns)
    excluded = re.compile("|".join(fnmatch.translate(p) for p in patterns if "*" in p) or "(?!)")
    model_type, group = source.config.get("model_type", str), recipe.get("group_size", int)
    layers = [_upright(layer, model_type) for layer in layers_of(source)]
    # Only ModelOpt's export for single files, which writes this key, can tile the scales.
    known = bool(recipe) and "quantization_config" not in source.metadata
    # Beside ComfyUI's key, tiled scales may be ModelOpt's own, or converted for ComfyUI with the nibbles.
    low_first = known or (bool(recipe) and "_quantization_metadata" not in source.metadata)
    declared = Order(False if low_first else None, "linear" if known else None)
    order = settle_order(source, [layer for layer, _ in layers], declared)

    odd: dict[str, str] = {}
    for layer, unpack in layers:
        entry = layer.entry(order, unpack, (group, group))
        algorithm = _algorithm_of(layer.module, by_layer, default)
        weights, entry.activations = _ALGORITHMS.get(algorithm, (None, entry.input_scale and entry.format))
        entry.padded = not known and len(entry.shape) == 2
        if weights not in (entry.format, None):
            odd.setdefault(f"is {entry.format}, but the configuration says {algorithm}", entry.name)
        if layer.module in exact or excluded.match(layer.module):
            odd.setdefault("is quantized, but the configuration excludes it", entry.name)
        yield entry
    # In an export of a DeepSeek model, the layers that were left alone are as DeepSeek stored them.
    yield from deepseek.entries(source)
    for name in by_layer:
        if f"{name}.weight" in source.tensors:
            odd.setdefault("is plain, but the configuration lists it as quantized", f"{name}.weight")
    source.suspects += [f"{name!r} {problem}" for problem, name in odd.items()]
