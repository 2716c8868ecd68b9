"""What ModelOpt and ComfyUI share: the names of their tensors, but not the order of what is in them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fourge.checkpoints import packing
from fourge.checkpoints.entry import Entry, Unpack, as_stored
from fourge.checkpoints.source import Source
from fourge.checkpoints.stored import Stored

_CACHED_WORDS = 1 << 15
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


class Order(NamedTuple):
    high_nibble_first: bool | None
    scale_layout: str | None


def _swap_nibbles(codes: Tensor) -> None:
    """In place and piece by piece, which costs little beside reading them. Rows are whole words."""
    words = codes.view(torch.uint8).numpy().reshape(-1).view(np.uint64)
    for start in range(0, words.size, _CACHED_WORDS):
        piece = words[start : start + _CACHED_WORDS]
        high = piece >> 4
        high &= _LOW_NIBBLES
        piece &= _LOW_NIBBLES
        piece <<= 4
        piece |= high


def _high_first(inner: Unpack) -> Unpack:
    def unpack(codes: Stored, scales: Stored | None) -> tuple[Tensor, Tensor | None]:
        parts = inner(codes, scales)
        _swap_nibbles(parts[0])
        return parts

    return unpack


class Layer(NamedTuple):
    module: str
    codes: Stored
    scales: Stored
    global_scale: Stored | None
    input_scale: Stored | None
    smooth: Stored | None

    @property
    def block_format(self) -> str | None:
        if self.codes.dtype in packing.FP8:
            return "mxfp8" if self.scales.dtype in packing.EXPONENTS else None
        return "nvfp4" if self.global_scale or self.scales.dtype == torch.float8_e4m3fn else "mxfp4"

    def layouts(self) -> list[str]:
        block = 16 if self.block_format == "nvfp4" else 32
        return packing.layouts_that_fit(packing.weight_shape(self.codes), self.scales, block)

    def entry(self, order: Order, unpack: Unpack | None = None, fp8_block: tuple[int, ...] = ()) -> Entry:
        name, format = self.codes.name, self.block_format
        if format is None:
            entry = packing.eight_bit(name, self.codes, self.scales, fp8_block)
            entry.unpack = unpack or entry.unpack
        else:
            unpack = unpack or as_stored
            unpack = _high_first(unpack) if order.high_nibble_first and format != "mxfp8" else unpack
            layout = order.scale_layout or "linear"
            entry = packing.block_scaled(name, self.codes, self.scales, format, layout, unpack)
            # Bytes for every 16 elements are NVFP4's scales here: ModelOpt's MXFP4 has blocks of 32.
            if self.global_scale is None and entry.block == 16:
                raise self.codes.error(f"needs tensor {self.scales.name + '_2'!r}, which is missing")
        if self.global_scale and format != "nvfp4":
            raise self.global_scale.error(f"is a second scale, which {self.codes} cannot have")
        return packing.attach(entry, self.global_scale, self.input_scale, self.smooth)


def layers_of(source: Source) -> list[Layer]:
    """A layer's are X.weight and X.weight_scale; a stack's are X and X_weight_scale."""
    layers = []
    for scales in source.ending("weight_scale"):
        stem = scales.name.removesuffix("weight_scale")
        codes = source.require(stem[:-1] if stem.endswith("_") else stem + "weight", scales)
        others = (source.take(stem + part) for part in ("weight_scale_2", "input_scale", "pre_quant_scale"))
        layers.append(Layer(stem[:-1], codes, source.require(scales.name, codes), *others))
    return layers


def settle_order(source: Source, layers: list[Layer], declared: Order) -> Order:
    """From the caller, from what the file declares, and from layers that do not fill whole tiles."""
    layers = [layer for layer in layers if layer.block_format]
    layout = source.scale_layout or declared.scale_layout
    if layout is None:
        fits = [layer.layouts() or ["linear"] for layer in layers]
        layout = next((layouts[0] for layouts in fits if len(layouts) == 1), None)
    high_first = declared.high_nibble_first if source.high_nibble_first is None else source.high_nibble_first
    # Only ComfyUI puts the high nibble first, and it always tiles.
    if high_first is None and (layout == "linear" or all(layer.block_format == "mxfp8" for layer in layers)):
        high_first = False
    if layers and (high_first is None or layout is None):
        open_questions = ["nibble order"] * (high_first is None) + ["scale layout"] * (layout is None)
        raise layers[0].codes.error(
            f"has an ambiguous {' and '.join(open_questions)}, and a wrong guess would ruin the weights: "
            "give high_nibble_first=True and scale_layout='tiled' for a file made for ComfyUI, or "
            "high_nibble_first=False and the scale_layout, 'linear' or 'tiled', that ModelOpt exported"
        )
    return Order(high_first, layout)
