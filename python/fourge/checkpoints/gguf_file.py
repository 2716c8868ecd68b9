"""The header of a GGUF file.

The gguf package's reader believes any length that a header claims, and takes seconds over a vocabulary.
"""

import math
import mmap
import struct
from pathlib import Path

import torch

from fourge.checkpoints.stored import File, Stored

MXFP4, NVFP4 = 39, 40
# Elements and bytes.
FP4_BLOCKS = {MXFP4: (32, 17), NVFP4: (64, 36)}

_PLAIN = {
    0: torch.float32,
    1: torch.float16,
    24: torch.int8,
    25: torch.int16,
    26: torch.int32,
    27: torch.int64,
    28: torch.float64,
    30: torch.bfloat16,
}
_UINT32, _STRING, _ARRAY = 4, 8, 9
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_MOST_DIMENSIONS = 4
_MOST_ITEMS = 1 << 22  # several times the largest vocabulary


class _Cursor:
    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self.data, self.path, self.at = data, path, 0

    def skip(self, count: int) -> int:
        if count > len(self.data) - self.at:
            raise ValueError(f"{self.path}: is truncated, or its header claims more than the file holds")
        self.at += count
        return self.at - count

    def number(self, code: str) -> int:
        return int(struct.unpack_from("<" + code, self.data, self.skip(struct.calcsize(code)))[0])

    def count(self, most: int = _MOST_ITEMS, code: str = "Q") -> int:
        if (count := self.number(code)) > most:
            raise ValueError(f"{self.path}: its header claims a count of {count}, but the limit is {most}")
        return count

    def text(self) -> str:
        start = self.skip(self.count(0xFFFF))
        return self.data[start : self.at].decode(errors="backslashreplace")

    def skip_value(self, kind: int) -> None:
        count = 1
        if kind == _ARRAY:
            kind = self.number("I")
            count = self.count() if kind == _STRING else self.number("Q")
        if kind == _STRING:
            for _ in range(count):
                self.skip(self.number("Q"))
        elif kind in _VALUE_BYTES:
            self.skip(count * _VALUE_BYTES[kind])
        else:
            raise ValueError(f"{self.path}: its header has a value of the unsupported type {kind}")


def _block_of(kind: int, where: str) -> tuple[int, int]:
    if kind in FP4_BLOCKS:
        return FP4_BLOCKS[kind]
    try:
        import gguf
    except ImportError:
        raise ValueError(f"{where} has GGML's type {kind}; to expand it, install fourge[gguf]") from None
    if kind not in gguf.GGML_QUANT_SIZES:
        raise ValueError(f"{where} has the unknown type {kind}")
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind)]


def _descriptions(cursor: _Cursor) -> list[tuple[str, tuple[int, ...], int, int]]:
    """Each tensor's name, shape, type and place in the file."""
    cursor.skip(8)
    tensor_count, alignment = cursor.count(), 32
    for _ in range(cursor.count()):
        key, kind = cursor.text(), cursor.number("I")
        if (key, kind) == ("general.alignment", _UINT32):
            alignment = max(cursor.number("I"), 1)
        else:
            cursor.skip_value(kind)
    found = []
    for _ in range(tensor_count):
        name = cursor.text()
        sizes = [cursor.number("Q") for _ in range(cursor.count(_MOST_DIMENSIONS, "I"))]
        found.append((name, tuple(reversed(sizes)), cursor.number("I"), cursor.number("Q")))
    start = cursor.at + -cursor.at % alignment
    return [(name, shape, kind, start + offset) for name, shape, kind, offset in found]


def read_header(path: Path) -> tuple[list[Stored], dict[str, tuple[int, tuple[int, ...]]]]:
    """The tensors, and the type and shape of those that are quantized. These are stored as rows of bytes."""
    file = File(path)
    with path.open("rb") as stream:
        if stream.read(8) not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
            raise ValueError(f"{path}: is no little-endian GGUF file of version 2 or 3")
    with mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ) as data:
        descriptions = _descriptions(_Cursor(data, path))
    tensors, types, end = [], {}, 0
    for name, shape, kind, offset in sorted(descriptions, key=lambda found: (found[3], math.prod(found[1]))):
        tensor = Stored(file, name, _PLAIN.get(kind, torch.uint8), shape, offset)
        if kind not in _PLAIN:
            elements, size = _block_of(kind, f"{path}: tensor {name!r}")
            if not shape or shape[-1] % elements:
                raise tensor.error(f"must have rows of whole blocks of {elements}")
            tensor, types[name] = (
                tensor.view(shape=(*shape[:-1], shape[-1] // elements * size)),
                (kind, shape),
            )
        if offset < end:
            raise tensor.error("overlaps the one before it")
        end = offset + tensor.nbytes
        if end > file.size:
            raise tensor.error(
                f"ends at byte {end}, but the file has {file.size}: it is truncated or damaged"
            )
        tensors.append(tensor)
    return tensors, types
