"""The header of a safetensors file."""

import os
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from fourge.checkpoints.stored import File, Stored, json_object

_LARGEST_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def _header_size(file: File) -> int:
    return int.from_bytes(os.pread(file.descriptor, 8, 0), "little")


def _diagnosis(file: File) -> str | None:
    """The library says that a file is wrong, but not which tensor."""
    start = 8 + _header_size(file)
    if os.pread(file.descriptor, 23, 0) == b"version https://git-lfs":
        return "is a Git LFS pointer, not the weights: run `git lfs pull`"
    if start > min(file.size, _LARGEST_HEADER):
        return f"is truncated or no safetensors file: it has {file.size} bytes, and a header of {start}"
    header = json_object(os.pread(file.descriptor, start - 8, 8), f"the header of {file.path}")
    beyond = []
    for name, fields in header.items():
        match fields:
            case {"data_offsets": [int(), int(end)]} if start + end > file.size:
                beyond.append((start + end, name))
            case {"shape": [*sizes]} if any(isinstance(size, int) and size > 2 * file.size for size in sizes):
                return f"tensor {name!r} claims the shape {sizes}, but the file has {file.size} bytes"
    if beyond:
        end, name = min(beyond)
        return f"tensor {name!r} ends at byte {end}, but the file has {file.size}: it is truncated"
    return None


def read_header(path: Path) -> tuple[list[Stored], dict[str, str]]:
    """The tensors, in the file's order, and the metadata."""
    file = File(path)
    try:
        # This checks that the tensors fill the file exactly, one after another.
        header = safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path}: {_diagnosis(file) or ascii(str(error))}") from None
    tensors, offset = [], 8 + _header_size(file)
    with header:
        for name in header.offset_keys():
            part = header.get_slice(name)
            kind, shape = part.get_dtype(), part.get_shape()
            if kind not in _DTYPES or (kind == "F4" and shape[-1] % 2):
                raise ValueError(f"{path}: tensor {name!r} is {kind} {shape}, which is not supported")
            if kind == "F4":  # the header counts elements, and PyTorch pairs
                shape[-1] //= 2
            tensors.append(Stored(file, name, _DTYPES[kind], tuple(shape), offset))
            offset += tensors[-1].nbytes
        return tensors, header.metadata() or {}
