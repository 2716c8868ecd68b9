"""The operations under torch.compile(fullgraph=True). Slow to start, so in a file of their own."""

import pytest
import torch
from torch.utils import _pytree as pytree

import fourge
from fourge import _library
from fourge.qtensor import as_operand
from samples import gaussian, weights


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    """Traces as the default back end does, but generates no code."""
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def assert_same(found, expected):
    torch.testing.assert_close(pytree.tree_leaves(found), pytree.tree_leaves(expected), rtol=0, atol=0)


class Block(torch.nn.Module):
    """Holds plain buffers and makes a QTensor of them in each call."""

    def __init__(self, w):
        super().__init__()
        self.codes, self.scales, self.global_scale = map(torch.nn.Buffer, pytree.tree_leaves(w))
        self.bias = torch.nn.Parameter(gaussian(w.device, w.shape[0]))

    def forward(self, x):
        w = fourge.QTensor(self.codes, self.scales, self.global_scale, "nvfp4", 16)
        hidden = fourge.linear(x, w, self.bias, activation="gelu_tanh", precision="w4a8")
        hidden = fourge.linear(fourge.quantize(hidden, "w4a8"), w, alpha=0.5, precision="w4a8")
        hidden = fourge.linear(hidden, w, precision="w4a4", input_scale=self.global_scale)
        return fourge.linear(fourge.quantize(hidden, per_row=True), w, out_dtype=torch.float32)


@torch.no_grad()
def test_inductor_compiles_once_for_any_number_of_tokens(device):
    block = Block(weights(device, 96, 96))
    fast = torch.compile(block, fullgraph=True)
    x = gaussian(device, 2, 5, 96)
    torch._dynamo.mark_dynamic(x, 1)
    assert_same(fast(x), block(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (2, 64, 65, 300):
            x = gaussian(device, 2, m, 96)
            assert_same(fast(x), block(x))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "w4a8"])
def test_qtensors_as_inputs_and_outputs(device, format):
    def layer(q, w):
        return fourge.quantize(fourge.linear(q, w), format, per_row=True), q.dequantize()

    fast, w = compiled(layer, dynamic=True), weights(device, 160, 96)
    for m, stance in [(5, "default"), (7, "fail_on_recompile"), (300, "fail_on_recompile")]:
        q = fourge.quantize(gaussian(device, m, 96), format, per_row=True)
        with torch.compiler.set_stance(stance):
            found = fast(q, w)
        assert isinstance(found[0], fourge.QTensor)
        assert_same(found, layer(q, w))


def test_joining_and_cutting(device):
    def rearrange(x, scale):
        q = fourge.quantize(x, global_scale=scale)
        return fourge.stack([fourge.cat([q, q]).narrow(1, 16, 32)] * 2)

    arguments = gaussian(device, 5, 96), torch.full((5,), 0.01, device=device)
    assert_same(compiled(rearrange)(*arguments), rearrange(*arguments))


def test_autocast(device):
    def layer(x, w):
        with torch.autocast(device, torch.float16):
            return fourge.linear(x, w, precision="w4a4", input_scale=0.01)

    arguments = gaussian(device, 5, 96, dtype=torch.float32), weights(device, 64, 96)
    assert_same(compiled(layer)(*arguments), layer(*arguments))


def test_forward_works_with_gradients_enabled_and_backward_raises(device):
    block, x = Block(weights(device, 96, 96)), gaussian(device, 5, 96).requires_grad_()
    result = compiled(block)(x)
    assert_same(result, block(x))
    with pytest.raises(RuntimeError, match="no gradient"):
        result.sum().backward()


def test_export():
    block, x = Block(weights("cpu", 96, 96)).requires_grad_(False), gaussian("cpu", 5, 96)
    assert_same(torch.export.export(block, (x,)).module()(x), block(x))


def test_fake_kernels_agree_with_the_real_ones(device):
    x, w = gaussian(device, 3, 130, 96), weights(device, 3, 72, 96, format="mxfp4")
    for operator, arguments in [
        (_library.quantize_op, (x, "nvfp4", 16, None, True, False)),
        (_library.quantize_op, (x, "mxfp4", 32, w.global_scale, True, False)),
        (_library.quantize_op, (x, "w4a8", 96, None, False, True)),
        (_library.dequantize_op, (*as_operand(w), torch.float16)),
        (_library.linear_scales_op, as_operand(w)),
        (_library.tile_scales_op, (w.linear_scales(), True)),
        (_library.linear_op, (*as_operand(x), *as_operand(w), None, None, 1.0, "w4a8", None, None, None)),
    ]:
        report = torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(report.values()) == {"SUCCESS"}
