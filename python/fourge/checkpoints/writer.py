"""Writes a compressed-tensors checkpoint, holding no more than one shard at a time."""

import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fourge.checkpoints.dialects.compressed_tensors import LAST_BIT
from fourge.checkpoints.encoding import Scheme, encode, recipe
from fourge.checkpoints.entry import Weight
from fourge.checkpoints.experts import STACK
from fourge.checkpoints.location import STEMS
from fourge.nn.expert_formula import ExpertFormula
from fourge.nn.rows import gather_rows
from fourge.qtensor import QTensor

SHARD_BYTES = 2_000_000_000


class ExpertNames(NamedTuple):
    """Of experts that are stored one by one."""

    container: str
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


class Writer:
    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self._folder, self._shard_bytes = folder, shard_bytes
        self._pending: dict[str, Tensor] = {}
        self._metadata = {"format": "pt"}
        self._pending_bytes = self.total_bytes = 0
        self._shards: list[list[str]] = []
        self._names: set[str] = set()
        self.schemes: dict[str, Scheme] = {}
        self.global_scales: dict[str, float] = {}
        self.embeddings: set[str] = set()
        self.ignored: list[str] = []
        """Modules that stay plain. Those whose weights are added are listed here without asking."""

    def _add(self, tensors: dict[str, Tensor]) -> None:
        """They stay together in one shard."""
        if twice := self._names & tensors.keys():
            raise ValueError(f"cannot save two tensors named {min(twice)!r}")
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + size > self._shard_bytes:
            self._flush()
        self._names.update(tensors)
        self._pending |= {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        self._pending_bytes += size
        self.total_bytes += size

    def _flush(self) -> None:
        storages = set()
        for name, tensor in self._pending.items():
            if (storage := tensor.untyped_storage().data_ptr()) in storages:
                self._pending[name] = tensor.clone()  # safetensors refuses shared memory
            storages.add(storage)
        try:
            save_file(self._pending, self._folder / f"{len(self._shards)}.part", self._metadata)
        except SafetensorError as error:
            raise OSError(f"{self._folder}: {error}") from None
        self._shards.append(list(self._pending))
        self._pending, self._pending_bytes, self._metadata = {}, 0, {"format": "pt"}

    def add_plain(self, name: str, tensor: Tensor) -> None:
        if tensor.dim() == 2 and name.endswith(".weight"):
            self.ignored.append(name.removesuffix(".weight"))
        elif tensor.dim() == 3 and (stack := STACK.fullmatch(name)):
            self.ignored.append(rf"re:{re.escape(stack['name'])}(\.|$)")
        self._add({name: tensor})

    def add_matrix(
        self, module: str, weight: Weight, eight_bit_input: bool = False, stored: bool = True
    ) -> None:
        """A tied layer is described, but not `stored`."""
        tensors, self.schemes[module], last_bit = encode(module, weight, eight_bit_input)
        if "weight_global_scale" in tensors:
            self.global_scales[module] = float(tensors["weight_global_scale"])
        if stored:
            self._add({f"{module}.{name}".removeprefix("."): tensor for name, tensor in tensors.items()})
            if last_bit:
                self._metadata[LAST_BIT + module] = str(last_bit)

    def add_expert(
        self, names: ExpertNames, expert: int, formula: ExpertFormula | None, value: Weight | Tensor
    ) -> None:
        """One expert's matrix or bias: of its first projection, or without `formula` of its second."""
        whole = value.value if isinstance(value, Weight) else value
        parts: Iterable[tuple[str, Tensor | None]] = [(names.up if formula else names.down, None)]
        if formula and formula.gated:
            halves = formula.halves(torch.arange(whole.shape[0], device=whole.device))
            parts = zip((names.gate, names.up), halves, strict=True)
        for projection, rows in parts:
            module = f"{names.container}.{expert}.{projection}".removeprefix(".")
            if isinstance(value, Weight):
                assert isinstance(whole, QTensor)
                self.add_matrix(
                    module, value if rows is None else value._replace(value=gather_rows(whole, rows))
                )
            else:
                self.add_plain(f"{module}.bias", value if rows is None else value[rows])

    def finish(self, config: dict[str, Any]) -> None:
        self._flush()
        config = config | {"quantization_config": recipe(self.schemes, self.embeddings, self.ignored)}
        self.write_json("config.json", config)
        stem, count = STEMS["_class_name" in config], len(self._shards)
        weight_map: dict[str, str] = {}
        for index, names in enumerate(self._shards):
            file = f"{stem}-{index + 1:05}-of-{count:05}.safetensors" if count > 1 else f"{stem}.safetensors"
            shard = (self._folder / f"{index}.part").rename(self._folder / file)
            shutil.copymode(self._folder / "config.json", shard)  # safetensors' files are private
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            index_file = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
            self.write_json(f"{stem}.safetensors.index.json", index_file)

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        (self._folder / name).write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")
