"""The models in tests/stored. Its pickles name these classes, so their names and attributes must stay.

Each file is named after the commit whose package wrote it. With that package built in OLD, run in tests:

    PYTHONPATH=OLD/python python -c "import stored_models; stored_models.write('stored/d55ae1d.pt.gz')"
"""

import gzip
import io
from pathlib import Path

import torch
from torch import nn

import fourge

WIDTH = 32
SETTINGS = {"nvfp4": "w4a8", "mxfp4": "w4a16", "mxfp8": "w4a16", "fp8": "w4a16"}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj = nn.Linear(WIDTH, 8), nn.Linear(WIDTH, 8)
        self.v_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return (self.q_proj(x) @ self.k_proj(x).mT).softmax(-1) @ self.v_proj(x)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.down_proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm, self.mlp = Attention(), nn.RMSNorm(WIDTH), Gated()

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(self.norm(x))


class Stacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.down_proj = nn.Parameter(torch.randn(2, WIDTH, WIDTH).sign() / WIDTH)

    def forward(self, x, weights):
        return torch.einsum("te,enk,tk->tn", weights, self.down_proj, x)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, 2), Stacks()
        self.shared_expert, self.shared_expert_gate = Gated(), nn.Linear(WIDTH, 1)
        self.lm_head = nn.Linear(WIDTH, 4)

    def forward(self, x):
        shared = self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)
        return self.lm_head(self.experts(x, self.gate(x).softmax(-1)) + shared)


def _layer(rows, **options):
    return fourge.nn.Linear.from_float(torch.randn(rows, WIDTH) / 6, torch.randn(rows), **options)


@torch.no_grad()
def write(path):
    torch.manual_seed(0)
    modules = {
        "Linear": _layer(8, precision="w4a4", activation="relu"),
        "MLP": fourge.nn.MLP(_layer(WIDTH), _layer(8), norm=nn.LayerNorm(WIDTH)),
        "GatedMLP": fourge.nn.GatedMLP(_layer(2 * WIDTH), _layer(8), up_first=True),
        "Mixture": Mixture().eval(),
    }
    report = fourge.convert(modules["Mixture"])
    for format, precision in SETTINGS.items():
        modules[format] = Block().eval()
        fourge.convert(modules[format], format=format, precision=precision)
    x = torch.randn(3, WIDTH)
    tensors = [fourge.quantize(x, format) for format in SETTINGS]
    stored = {
        "x": x,
        "modules": modules,
        "states": {name: module.state_dict() for name, module in modules.items()},
        "outputs": {name: module(x) for name, module in modules.items()},
        "tensors": [(tensor, tensor.dequantize(torch.float32)) for tensor in tensors],
        "report": (report, str(report)),
    }
    torch.save(stored, file := io.BytesIO())
    Path(path).write_bytes(gzip.compress(file.getvalue(), mtime=0))
