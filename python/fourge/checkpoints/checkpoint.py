"""Opens a checkpoint, and reads its entries on demand."""

import os
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from fourge.checkpoints.dialects import read_entries
from fourge.checkpoints.entry import Device, Entry, Weight
from fourge.checkpoints.experts import Experts, find_experts
from fourge.checkpoints.location import locate
from fourge.checkpoints.source import Source, read_source
from fourge.qtensor import QTensor


class Checkpoint:
    """What `open_checkpoint` returns. It holds no weights, and may be read from several threads.

    Attributes:
        path: The local file or folder. From the hub, it holds only the weights and their configuration.
        files: The files of weights.
        config: config.json, or nothing.
        dialect: "modelopt", "compressed-tensors", "comfyui", "torchao", "gguf", "gpt-oss", "deepseek-v4",
            or "plain" if nothing is quantized.
        entries: By name, in the order of the files. Scales are part of their weight's entry; those of a
            KV cache are plain entries.
        suspects: Sentences on what is odd, but no obstacle.
    """

    def __init__(self, source: Source) -> None:
        self.path: Path = source.path
        self.files: list[Path] = source.files
        self.config: dict[str, Any] = source.config.values
        self.dialect, self.entries = read_entries(source)
        self.suspects: list[str] = source.suspects

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, dialect={self.dialect!r}, {len(self.entries)} entries)"

    @cached_property
    def experts(self) -> dict[str, Experts]:
        """Each layer's quantized experts, by their container's name. They are among `entries` too."""
        interleaved = self.dialect == "gpt-oss" or self.config.get("model_type") == "gpt_oss"
        return find_experts(self.entries, interleaved)

    @property
    def precision(self) -> str:
        """The default for the whole: "w4a8" if every 4-bit layer declares quantized inputs, or "w4a16"."""
        declared = {entry.precision for entry in self.entries.values() if entry.is_fp4}
        return "w4a8" if declared == {"w4a8"} else "w4a16"

    def read(self, name: str, device: Device = "cpu", *, experts: range | None = None) -> Weight:
        """Reads and checks one entry. Of a stack, `experts` reads that range and nothing else."""
        return self.entries[name].read(experts).to(device)


def open_checkpoint(
    path: str | os.PathLike[str],
    *,
    subfolder: str = "",
    high_nibble_first: bool | None = None,
    scale_layout: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
) -> Checkpoint:
    """Reads the headers and configuration of a file, a folder or a model on the Hugging Face hub.

    `high_nibble_first` and `scale_layout` ("linear" or "tiled") settle what a single file leaves open.
    The last four arguments are the hub's. A bad checkpoint raises ValueError or OSError, which names the
    file and the tensor: here if its headers show it, and else when that tensor is read.
    """
    if scale_layout not in (None, "linear", "tiled"):
        raise ValueError(f"scale_layout is {scale_layout!r}, but must be 'linear' or 'tiled'")
    hub = {"revision": revision, "token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
    return Checkpoint(read_source(locate(path, subfolder or "", hub), high_nibble_first, scale_layout))


def _companion(entry: Entry, part: str) -> str:
    stem = entry.name.removesuffix("weight")
    return stem + part if entry.name == "weight" or stem.endswith(".") else f"{entry.name}_{part}"


def load_weights(
    path: str | os.PathLike[str], *, device: Device = "cpu", **options: Any
) -> dict[str, Tensor | QTensor]:
    """All of a checkpoint: quantized weights as QTensors, and the rest as they are stored.

    Beside "X.weight" there may be "X.input_scale", which multiplies in every dialect, and AWQ's
    "X.pre_quant_scale". `options` are those of `fourge.checkpoints.open_checkpoint`.
    """
    checkpoint = open_checkpoint(path, **options)
    for suspect in checkpoint.suspects:
        warnings.warn(f"{checkpoint.path}: {suspect}", stacklevel=2)
    weights: dict[str, Tensor | QTensor] = {}
    for name, entry in checkpoint.entries.items():
        weights[name], input_scale, smooth = checkpoint.read(name, device)
        if input_scale is not None:
            weights[_companion(entry, "input_scale")] = input_scale
        if smooth is not None:
            weights[_companion(entry, "pre_quant_scale")] = smooth
    return weights
