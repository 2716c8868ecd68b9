"""ComfyUI's single files: ModelOpt's names, with the high nibble first and tiled scales."""

from collections.abc import Iterator

import torch

from fourge.checkpoints.dialects.weight_scale import Order, layers_of, settle_order
from fourge.checkpoints.entry import Entry
from fourge.checkpoints.source import Settings, Source

NAME = "comfyui"

_HEADER_KEY = "_quantization_metadata"
_MARK = "comfy_quant"
_LARGEST_MARK = 1 << 16
# Our format, and the type of its codes.
_FORMATS = {
    "nvfp4": ("nvfp4", torch.uint8),
    "mxfp8": ("mxfp8", torch.float8_e4m3fn),
    "float8_e4m3fn": ("fp8", torch.float8_e4m3fn),
    "float8_e5m2": ("fp8", torch.float8_e5m2),
}
# Files that hold a whole pipeline put this before the names that the header lists.
_PREFIX = "model.diffusion_model."


def matches(source: Source) -> bool:
    """ModelOpt writes the header key too, but never without its own beside it."""
    in_header = _HEADER_KEY in source.metadata and "quantization_config" not in source.metadata
    return bool(source.ending(_MARK)) or (in_header and not source.method and not source.sidecar)


def _marks(source: Source) -> dict[str, Settings]:
    marks = {
        _PREFIX + name if f"{_PREFIX}{name}.weight" in source.tensors else name: mark
        for name, mark in source.header(_HEADER_KEY).sections("layers").items()
    }
    for tensor in source.ending(_MARK):
        if tensor.dtype != torch.uint8 or tensor.nbytes > _LARGEST_MARK:
            raise tensor.error("must hold a short JSON text, as uint8")
        text = source.require(tensor.name, tensor).read().numpy().tobytes()
        where = f"{tensor.file.path}, tensor {tensor.name!r}"
        marks[tensor.name.removesuffix(_MARK)[:-1]] = Settings.of(text, where)
    return marks


def _check_mark(source: Source, module: str, mark: Settings) -> None:
    if (format := mark.get("format", str)) not in _FORMATS:
        raise mark.error(f"layer {module!r} has the format {format!r}, which is not supported")
    if (codes := source.tensors.get(f"{module}.weight")) is None:
        source.suspects.append(f"{module!r} is marked as quantized, but has no weight")
    elif codes.dtype.itemsize > 1:
        source.suspects.append(f"{codes.name!r} is plain, but is marked as {format}")
    elif f"{module}.weight_scale" not in source.tensors:
        raise codes.error(f"needs tensor {module + '.weight_scale'!r}, which is missing")
    elif codes.dtype == torch.uint8:
        source.tensors[codes.name] = codes.view(_FORMATS[format][1])


def entries(source: Source) -> Iterator[Entry]:
    marks = _marks(source)
    for module, mark in marks.items():
        _check_mark(source, module, mark)
    layers = layers_of(source)
    order = settle_order(source, layers, Order(True, "tiled"))
    for layer in layers:
        entry, found = layer.entry(order), marks.get(layer.module)
        if found and _FORMATS[found.get("format", str)][0] != entry.format:
            source.suspects.append(f"{entry.name!r} is {entry.format}, but is marked as another format")
        exact = found is not None and found.get("full_precision_matrix_mult", bool)
        entry.activations, entry.padded = None if exact else entry.format, entry.block > 0
        yield entry
