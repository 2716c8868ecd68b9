"""torchao's tensor subclasses, flattened for safetensors: `_weight_qdata`, `_weight_scale` and so on."""

from collections.abc import Iterator

import torch

from fourge.checkpoints import packing
from fourge.checkpoints.entry import Entry
from fourge.checkpoints.source import Settings, Source
from fourge.checkpoints.stored import Stored

NAME = "torchao"

_CLASSES = ("NVFP4Tensor", "MXTensor", "Float8Tensor")
_MX_ELEMENTS = ("float4_e2m1fn_x2", "float8_e4m3fn", "float8_e5m2")


def matches(source: Source) -> bool:
    return bool(source.ending("_qdata"))


def _block_scaled(source: Source, name: str, codes: Stored, scales: Stored, fields: Settings) -> Entry:
    is_nvfp4 = scales.dtype == torch.float8_e4m3fn
    format = "nvfp4" if is_nvfp4 else "mxfp8" if codes.dtype in packing.FP8 else "mxfp4"
    if "is_swizzled_scales" in fields.values:
        layouts = ["tiled" if fields.get("is_swizzled_scales", bool) else "linear"]
    else:
        layouts = packing.layouts_that_fit(packing.weight_shape(codes), scales, 16 if is_nvfp4 else 32)
    if source.scale_layout is None and len(layouts) > 1:
        raise scales.error(
            "has an ambiguous layout, since the header does not describe it: give scale_layout"
        )
    return packing.block_scaled(name, codes, scales, format, source.scale_layout or [*layouts, "linear"][0])


def _entry(source: Source, codes: Stored) -> Entry:
    stem = codes.name.removesuffix("qdata")
    module, dot, parameter = stem.rpartition(".")
    name = module + dot + parameter[1:-1]
    description = source.header(name)
    fields, kind = description.section("_data"), description.get("_type", str)
    element = fields.values.get("elem_dtype")
    element = element.get("_data") if isinstance(element, dict) else element
    if kind not in (*_CLASSES, "") or element not in (*_MX_ELEMENTS, None):
        raise codes.error(f"belongs to torchao's {element or kind!r}, which is not supported")
    parts = {part: source.require(stem + part, codes) for part in description.names("_tensor_data_names")}
    source.take(codes.name)
    scales = parts.get("scale") or source.require(stem + "scale", codes)
    if scales.dtype in packing.FLOATS and codes.dtype in packing.FP8:
        entry = packing.eight_bit(name, codes, scales, tuple(fields.get("block_size", list)[-2:]))
    else:
        entry = _block_scaled(source, name, codes, scales, fields)
    if unknown := parts.keys() - {"qdata", "scale", "per_tensor_scale", "act_per_tensor_scale"}:
        raise parts[min(unknown)].error("is a part of torchao's that is not supported")
    global_scale, input_scale = (
        parts.get(part) or source.take(stem + part) for part in ("per_tensor_scale", "act_per_tensor_scale")
    )
    entry.activations = entry.format if fields.values.get("act_quant_kwargs") or input_scale else None
    return packing.attach(entry, global_scale, input_scale)


def entries(source: Source) -> Iterator[Entry]:
    return (_entry(source, codes) for codes in source.ending("_qdata"))
