"""Turns a small model's own files into quantized checkpoints, and keeps a plain twin with the same values."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

import checkpoint_files as files
import fourge

LAYERS = r"(_proj|\.w[123]|query_key_value|dense\w*)\.weight$"


def fp4_of(weight, format="nvfp4"):
    q = fourge.quantize(weight.flatten(0, -2), format)
    elements = torch.stack([q.codes & 15, q.codes >> 4], -1).view(weight.shape)
    scales = q.linear_scales().view(*weight.shape[:-1], -1)
    return files.Fp4(elements, scales, float(q.global_scale), format)


def quantized(state, pattern=LAYERS, dialect=files.modelopt, **others):
    """The stored tensors. `state` takes the values that they hold."""
    stored = {}
    for name, tensor in state.items():
        if re.search(pattern, name):
            weight = fp4_of(tensor)
            stored |= dialect(name.removesuffix(".weight"), weight, **others)
            state[name] = weight.values.to(tensor.dtype)
        else:
            stored[name] = tensor
    return stored


class Saved:
    """`state` and `config` are as the model saves them, under the names that its checkpoints have."""

    def __init__(self, model, folder):
        with torch.no_grad():  # norms and biases start as ones and zeros, which would hide one left out
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter) / (8 if parameter.dim() == 1 else 32))
        self._kind, self._plain, self.folder = type(model), folder / "plain", folder / "quantized"
        model.save_pretrained(self._plain)
        (self._file,) = self._plain.glob("*.safetensors")
        self.state = {name: tensor.clone() for name, tensor in load_file(self._file).items()}
        self.config = json.loads((self._plain / "config.json").read_text())

    def write(self, stored=None, recipe=None, **options):
        stored = quantized(self.state) if stored is None else stored
        recipe = files.modelopt_config("W4A16_NVFP4") if recipe is None else recipe
        return files.write(self.folder, stored, self.config | recipe, **options)

    def twin(self, device="cpu", **options):
        save_file(self.state, self._file, {"format": "pt"})
        return self._kind.from_pretrained(self._plain, **options).to(device)
