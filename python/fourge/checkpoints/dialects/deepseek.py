"""DeepSeek-V4: MXFP4 experts stored as int8, beside FP8 layers with a scale for each 128x128 block."""

from collections.abc import Iterator

import torch

from fourge.checkpoints import packing
from fourge.checkpoints.entry import Entry
from fourge.checkpoints.source import Source
from fourge.checkpoints.stored import Stored

NAME = "deepseek-v4"

# DeepSeek's own name, and the one under which transformers saves it. Both multiply.
_SCALES = ("scale", "weight_scale_inv")
_PACKED = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)


def _layers(source: Source) -> Iterator[tuple[Stored, Stored]]:
    for codes in source.ending(".weight"):
        if codes.dtype in (*_PACKED, *packing.FP8):
            stem = codes.name.removesuffix("weight")
            for scales in filter(None, (source.tensors.get(stem + name) for name in _SCALES)):
                yield codes, scales
                break


def matches(source: Source) -> bool:
    return any(_layers(source)) and not source.ending("weight_scale")


def entries(source: Source) -> Iterator[Entry]:
    recipe = source.quantization
    block, powers_of_two = (
        tuple(recipe.get("weight_block_size", list)),
        recipe.get("scale_fmt", str) == "ue8m0",
    )
    for codes, scales in list(_layers(source)):
        source.take(codes.name)
        source.take(scales.name)
        if codes.dtype in _PACKED:
            entry = packing.block_scaled(codes.name, codes.view(torch.uint8), scales, "mxfp4")
        else:
            entry = packing.eight_bit(codes.name, codes, scales, block, powers_of_two)
        entry.activations = "fp8"
        yield packing.attach(
            entry, input_scale=source.take(codes.name.removesuffix("weight") + "input_scale")
        )
