"""Each producer's way of storing quantized weights.

A dialect's module has a `NAME`, `matches(source)`, and `entries(source)`, which takes the tensors that it
explains out of the source.
"""

import torch

from fourge.checkpoints.dialects import (
    comfyui,
    compressed_tensors,
    deepseek,
    gguf,
    gpt_oss,
    modelopt,
    torchao,
)
from fourge.checkpoints.entry import Entry
from fourge.checkpoints.packing import FP8
from fourge.checkpoints.source import Source

# The first that matches is taken. Several use the name weight_scale, so ModelOpt comes last.
_DIALECTS = (gguf, torchao, gpt_oss, compressed_tensors, deepseek, comfyui, modelopt)
_METHODS = ("", "torchao", "mxfp4", "compressed-tensors", "fp8", "modelopt", "modelopt_fp4", "modelopt_mixed")

# A layer with one of these computes something else than its codes times its scales.
_UNSUPPORTED = {
    "svdquant_lora_a": "NVFP4_SVD's low-rank branch",
    "svdquant_lora_b": "NVFP4_SVD's low-rank branch",
    "weight_zero_point": "asymmetric quantization",
    "weight_g_idx": "reordered columns",
    "qweight": "GPTQ, AWQ or SVDQuant with integers",
    "absmax": "bitsandbytes",
    "scale_weight": "ComfyUI's early scaled FP8",
}
_SCALES = (
    "weight_packed", "weight_scale", "weight_scale_2", "weight_scale_inv", "weight_global_scale",
    "_weight_qdata", "_weight_per_tensor_scale", "proj_blocks", "proj_scales",
)  # fmt: skip


def _refuse_unsupported(source: Source) -> None:
    for tensor in source.ending(*_UNSUPPORTED):
        if algorithm := _UNSUPPORTED.get(tensor.name.rpartition(".")[2]):
            raise tensor.error(f"belongs to {algorithm}, which is not supported")
    if source.method not in _METHODS:
        raise source.quantization.error(f"the quant_method {source.method!r} is not supported")


def _refuse_strays(source: Source, dialect: str) -> None:
    """What is left must be plain: neither codes without scales, nor scales without codes."""
    # ComfyUI's users also cast weights to FP8, with no scale.
    codes = (
        torch.uint8,
        torch.int8,
        torch.float4_e2m1fn_x2,
        *(() if dialect in ("plain", "comfyui") else FP8),
    )
    for tensor in source.ending("weight", "proj"):
        if tensor.dtype in codes and len(tensor.shape) > 1:
            raise tensor.error("holds codes, but its scale is missing")
    for tensor in source.ending(*_SCALES):
        raise tensor.error("is part of a quantized weight whose other tensors are missing")


def read_entries(source: Source) -> tuple[str, dict[str, Entry]]:
    _refuse_unsupported(source)
    dialect = next((dialect for dialect in _DIALECTS if dialect.matches(source)), None)
    quantized: list[Entry] = list(dialect.entries(source)) if dialect else []
    name: str = dialect.NAME if dialect else "plain"
    _refuse_strays(source, name)
    if source.method and not quantized:
        source.suspects.append(f"the configuration says {source.method!r}, but no tensor is quantized")
    if expanded := [entry.name for entry in quantized if entry.format is None]:
        source.suspects.append(
            f"{expanded[0]!r} is expanded to bf16, since no QTensor holds its format ({len(expanded)} in all)"
        )
    order = {path: index for index, path in enumerate(source.files)}
    found = [*quantized, *map(Entry.plain, source.tensors.values())]
    entries: dict[str, Entry] = {}
    for entry in sorted(found, key=lambda entry: (order[entry.data.file.path], entry.data.offset)):
        if entries.setdefault(entry.name, entry) is not entry:
            raise entry.data.error(f"and {entries[entry.name].data} are two versions of {entry.name!r}")
    return name if quantized else "plain", entries
