"""Writes small checkpoints in each dialect, from the formats' descriptions and without fourge."""

import json
import struct
from typing import NamedTuple

import torch
from safetensors.torch import save_file

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


class Fp4(NamedTuple):
    elements: torch.Tensor
    """One code a byte."""
    scales: torch.Tensor
    g: float = 1.0
    format: str = "nvfp4"

    @property
    def codes(self):
        return self.elements[..., 0::2] | self.elements[..., 1::2] << 4

    @property
    def swapped_codes(self):
        return self.elements[..., 0::2] << 4 | self.elements[..., 1::2]

    @property
    def typed_scales(self):
        return self.scales.view(E4M3) if self.format == "nvfp4" else self.scales

    @property
    def values(self):
        scales = self.scales.view(E4M3 if self.format == "nvfp4" else E8M0).double()
        block = self.elements.shape[-1] // scales.shape[-1]
        return E2M1[self.elements.long()] * scales.repeat_interleave(block, -1) * self.g


def ones(*shape, g=1.0, format="nvfp4"):
    shape = shape or (64, 64)
    block, byte = (16, 0x38) if format == "nvfp4" else (32, 127)
    scales = torch.full((*shape[:-1], shape[-1] // block), byte, dtype=torch.uint8)
    return Fp4(torch.full(shape, 2, dtype=torch.uint8), scales, g, format)


def random_fp4(*shape, g=1.0, format="nvfp4", seed=0):
    generator = torch.Generator().manual_seed(seed)
    block, least, most = (16, 0, 0x7F) if format == "nvfp4" else (32, 115, 135)
    elements = torch.randint(16, shape, generator=generator, dtype=torch.uint8)
    blocks = (*shape[:-1], shape[-1] // block)
    return Fp4(
        elements, torch.randint(least, most, blocks, generator=generator, dtype=torch.uint8), g, format
    )


def assert_holds(q, weight):
    assert (q.format, q.shape) == (weight.format, weight.elements.shape)
    assert torch.equal(q.codes.cpu(), weight.codes)
    assert torch.equal(q.linear_scales().cpu(), weight.scales)
    torch.testing.assert_close(q.dequantize().cpu().double(), weight.values, rtol=3e-7, atol=0)


def tiled(scales):
    rows, blocks = scales.shape
    tiles = (blocks + 3) // 4
    r, b = torch.arange(rows)[:, None], torch.arange(blocks)
    result = torch.zeros((rows + 127) // 128 * tiles * 512, dtype=torch.uint8)
    result[512 * (r // 128 * tiles + b // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + b % 4] = scales
    return result.view(-1, 4 * tiles)


def modelopt(module, weight, /, **others):
    parts = {"weight": weight.codes, "weight_scale": weight.typed_scales}
    if weight.format == "nvfp4":
        parts["weight_scale_2"] = weight.g
    return {f"{module}.{name}": torch.as_tensor(part) for name, part in (parts | others).items()}


def comfyui(module, weight, /, **others):
    parts = {"weight": weight.swapped_codes, "weight_scale": tiled(weight.scales).view(E4M3)}
    return modelopt(module, weight, **parts | others)


def comfy_mark(**fields):
    return torch.tensor(list(json.dumps({"format": "nvfp4"} | fields).encode()), dtype=torch.uint8)


def compressed(module, weight, /, **others):
    parts = {"weight_packed": weight.codes, "weight_scale": weight.typed_scales}
    if weight.format == "nvfp4":
        parts["weight_global_scale"] = [1 / weight.g]
    return {f"{module}.{name}": torch.as_tensor(part) for name, part in (parts | others).items()}


def modelopt_config(algorithm="NVFP4", **fields):
    return {"quantization_config": {"quant_method": "modelopt", "quant_algo": algorithm, **fields}}


def compressed_config(activations=None, **fields):
    scheme = {"num_bits": 4, "type": "float", "group_size": 16}
    group = {"targets": ["Linear"], "weights": scheme, "input_activations": activations and scheme}
    recipe = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    return {"quantization_config": recipe | fields}


def write(folder, tensors, config=None, *, shards=1, metadata=None):
    """Deals the tensors out in turn, so that a layer's lie in different shards."""
    folder.mkdir(parents=True, exist_ok=True)
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        part = {name: tensors[name].clone().contiguous() for name in tensors if weight_map[name] == file}
        save_file(part, folder / file, metadata)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def gguf_blocks(weight):
    block = 16 if weight.format == "nvfp4" else 32
    halves = weight.elements.unflatten(-1, (-1, 2, block // 2))
    codes = halves[..., 0, :] | halves[..., 1, :] << 4
    group = 4 if weight.format == "nvfp4" else 1
    parts = (
        weight.scales.unflatten(-1, (-1, group)),
        codes.flatten(-2).unflatten(-1, (-1, group * block // 2)),
    )
    return torch.cat(parts, -1).flatten(-2)


def write_gguf(path, tensors):
    """Of Fp4 weights and fp32 tensors."""

    def text(string):
        return struct.pack("<Q", len(string)) + string.encode()

    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), 1)
    header += text("tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 2) + text("a") + text("bc")
    data = b""
    for name, tensor in tensors.items():
        is_fp4 = isinstance(tensor, Fp4)
        shape = tensor.elements.shape if is_fp4 else tensor.shape
        kind = {"mxfp4": 39, "nvfp4": 40}[tensor.format] if is_fp4 else 0
        header += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, len(data))
        data += (gguf_blocks(tensor) if is_fp4 else tensor).numpy().tobytes()
        data += bytes(-len(data) % 32)
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path
