import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fourge
from fourge.nn.norm import Norm
from twins import exact_bound, relative_error

WIDTH, INNER = 128, 192
BOUNDS = {"w4a16": 0.008, "w4a8": 0.08}


def layer(outputs, inputs, device, precision="w4a16", dtype=torch.float32):
    weight, bias = torch.randn(outputs, inputs) * inputs**-0.5, torch.randn(outputs) / 4
    return fourge.nn.Linear.from_float(weight, bias, precision=precision).to(device, dtype)


def make(gated, device, precision="w4a16", dtype=torch.float32, **options):
    norm = (nn.RMSNorm if gated else nn.LayerNorm)(WIDTH, device=device, dtype=dtype)
    for parameter in norm.parameters():
        nn.init.normal_(parameter, mean=0.5, std=0.5)
    up = layer(INNER * (1 + gated), WIDTH, device, precision, dtype)
    kind = fourge.nn.GatedMLP if gated else fourge.nn.MLP
    return kind(up, layer(WIDTH, INNER, device, precision, dtype), **{"norm": norm} | options)


def exact(layer, x):
    return F.linear(x, layer.qweight.dequantize().double(), layer.bias.double())


@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("gated", [False, True])
@torch.no_grad()
def test_adaptive_norm_and_mlp_meet_their_bound(device, gated, dtype, precision, tokens):
    mlp = make(gated, device, precision, dtype)
    x = torch.randn(2, tokens, WIDTH, device=device, dtype=dtype)
    scale, shift = (torch.randn(2, 1, 2 * WIDTH, device=device, dtype=dtype) / 4).chunk(2, dim=-1)
    z = exact(mlp.up, copy.deepcopy(mlp.norm).double()(x.double()) * (1 + scale.double()) + shift.double())
    hidden = F.silu(z[..., :INNER]) * z[..., INNER:] if gated else F.gelu(z, approximate="tanh")
    result = mlp(x, scale, shift)
    assert result.dtype == dtype
    assert relative_error(result, exact(mlp.down, hidden)) < BOUNDS[precision]


@torch.no_grad()
def test_up_may_come_first_and_the_norm_may_be_absent(device):
    mlp = make(True, device, norm=None, activation="relu2", up_first=True)
    x = torch.randn(5, WIDTH, device=device)
    up, gate = exact(mlp.up, x.double()).chunk(2, dim=-1)
    assert relative_error(mlp(x), exact(mlp.down, gate.relu() ** 2 * up)) < 4 * exact_bound(device)
    with pytest.raises(ValueError, match="no norm"):
        mlp(x, x[0])


@pytest.mark.parametrize("precision", ["w4a16", "w4a8", "w4a4"])
@torch.no_grad()
def test_equals_the_staged_calls(device, precision):
    mlp = make(True, device, precision, torch.bfloat16)
    x = torch.randn(256, WIDTH, device=device, dtype=torch.bfloat16)
    normed = fourge.rms_norm(x, mlp.norm.weight, eps=torch.finfo(torch.float32).eps)
    if precision == "w4a8":
        normed = fourge.quantize(normed, "w4a8")
    staged = mlp.down(fourge.gated_linear(normed, mlp.up.qweight, mlp.up.bias, precision=precision))
    assert relative_error(mlp(x), staged) < 2**-8


@pytest.mark.parametrize("tokens", [8, 9])
@torch.no_grad()
def test_the_norm_writes_eight_bits_unless_a_gpu_has_few_tokens(device, tokens):
    mlp, x = make(True, device, "w4a8"), torch.randn(1, tokens, WIDTH, device=device)
    operand = Norm.of_pytorch(mlp.norm).operand(mlp.norm, x, None, None, mlp.up)
    assert isinstance(operand, fourge.QTensor) == (device == "cpu" or tokens == 9)


@pytest.mark.parametrize("gated", [False, True])
@torch.no_grad()
def test_compiles_and_follows_autocast(device, gated):
    mlp = make(gated, device, "w4a8")
    x = torch.randn(40, WIDTH, device=device)
    assert torch.equal(torch.compile(mlp, fullgraph=True, backend="aot_eager")(x), mlp(x))
    with torch.autocast(device, torch.bfloat16):
        assert mlp(x).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"norm": nn.GroupNorm(2, WIDTH)}, "GroupNorm"),
        ({"norm": nn.LayerNorm((2, WIDTH))}, "of rows"),
        ({"norm": nn.LayerNorm(WIDTH + 16)}, "weight"),
        ({"activation": "mish"}, "mish"),
    ],
)
def test_bad_options_are_refused_at_once(options, named):
    with pytest.raises(ValueError, match=named):
        make(False, "cpu", **options)


def test_layers_that_do_not_fit_are_refused():
    up, down = layer(INNER, WIDTH, "cpu"), layer(WIDTH, INNER, "cpu")
    with pytest.raises(ValueError, match="twice the 192"):
        fourge.nn.GatedMLP(up, down)
    with pytest.raises(ValueError, match="down is Linear"):
        fourge.nn.MLP(up, nn.Linear(INNER, WIDTH))
