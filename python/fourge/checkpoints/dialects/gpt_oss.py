"""gpt-oss: stacks of MXFP4 experts, as `X_blocks` and `X_scales`. Gate and up alternate by rows."""

from collections.abc import Iterator

import torch

from fourge.checkpoints import packing
from fourge.checkpoints.entry import Entry
from fourge.checkpoints.source import Source
from fourge.checkpoints.stored import Stored

NAME = "gpt-oss"

_BLOCK_BYTES = 16


def _blocks(source: Source) -> list[Stored]:
    """OpenAI's own files have a dot where those for transformers have the underscore."""
    found = source.ending("_blocks", ".blocks")
    return [tensor for tensor in found if tensor.dtype == torch.uint8 and len(tensor.shape) > 1]


def matches(source: Source) -> bool:
    return bool(_blocks(source))


def entries(source: Source) -> Iterator[Entry]:
    for blocks in _blocks(source):
        stem = blocks.name.removesuffix("blocks")
        source.take(blocks.name)
        scales = source.require(stem + "scales", blocks)
        if blocks.shape != (*scales.shape, _BLOCK_BYTES):
            raise scales.error(
                f"disagrees with {blocks}, which must have {_BLOCK_BYTES} bytes for each scale"
            )
        codes = blocks.view(shape=(*blocks.shape[:-2], blocks.shape[-2] * _BLOCK_BYTES))
        yield packing.block_scaled(stem[:-1], codes, scales, "mxfp4")
