"""A bad argument raises ValueError, with its name, its value and the rule; the next call works."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import fourge
from fourge import cat, gated_linear, layer_norm, linear, plan_linear, quantize, rms_norm, stack
from samples import constant_weights, ones

from_parts = fourge.QTensor.from_parts


def with_byte(scales, byte):
    scales = scales.clone()
    scales[..., 7, 1] = byte
    return scales


REFUSALS = {
    "linear: x has 48 columns, but w is [32, 64]": lambda t: linear(t.x[:, :48], t.w),
    "linear: x is a NoneType, but must be a tensor": lambda t: linear(None, t.w),
    "linear: x has the type list, but must be Tensor": lambda t: linear([1.0] * 64, t.w),
    "linear: bias has the type QTensor, but must be Tensor": lambda t: linear(t.x, t.w, t.q),
    "linear: activation has the type function": lambda t: linear(t.x, t.w, activation=lambda v: v),
    "linear: amax has the type float, but must be Tensor": lambda t: linear(t.x, t.w, amax=1.0, out=t.y),
    "linear: out_dtype has the type str, but must be torch.dtype": lambda t: linear(t.x, t.w, out_dtype="f"),
    "gated_linear: w is a NoneType": lambda t: gated_linear(t.x, None, return_preactivation=True),
    "norm: weight has the type tuple, but must be Tensor": lambda t: layer_norm(t.x, (64,)),
    "from_parts: scales is a list, but must be a tensor": lambda t: from_parts(t.codes, [0x38]),
    "from_float: weight is a Linear": lambda t: fourge.nn.Linear.from_float(torch.nn.Linear(64, 64)),
    "cat: tensors is a QTensor, but must be a list": lambda t: cat(t.w),
    "linear: x is Double, but must be bf16, fp16 or fp32": lambda t: linear(t.x.double(), t.w),
    "linear: x is [], but needs at least one dimension": lambda t: linear(t.x[0, 0], t.w),
    "linear: x is [2, 64], but a stack has three dimensions": lambda t: linear(t.x, t.stack),
    "linear: x is [3, 2, 64], but w is [2, 32, 64]": lambda t: linear(t.x.expand(3, 2, 64), t.stack),
    "linear: x was quantized with stacked=False": lambda t: linear(quantize(t.x.expand(2, 2, 64)), t.stack),
    "linear: x was quantized with stacked=True": lambda t: linear(t.stack, t.w),
    "linear: w is [64], but must be a matrix": lambda t: linear(t.x, t.x[0]),
    "linear: w is w4a8, which is only for activations": lambda t: linear(t.x, quantize(t.x, "w4a8")),
    "linear: w is [2, 2, 64], but must be a matrix": lambda t: linear(t.x, quantize(t.x.expand(2, 2, 64))),
    "linear: w is on meta, but x is on": lambda t: linear(t.x, t.w.to("meta")),
    "linear: w.scales has 9 bytes": lambda t: linear(t.x, replace(t.w, scales=t.w.scales[:9])),
    "linear: w.codes has gaps": lambda t: linear(t.x, replace(t.w, codes=t.codes[::2])),
    "linear: w.global_scale is [3]": lambda t: linear(t.x, replace(t.w, global_scale=t.one.repeat(3))),
    "linear: w.global_scale is Half": lambda t: linear(t.x, replace(t.w, global_scale=t.one.half())),
    "linear: bias has 64 values, but w is [32, 64]": lambda t: linear(t.x, t.w, t.x[0]),
    "linear: bias is [2, 32], but must be [N]": lambda t: linear(t.x, t.w, t.x[:, :32]),
    "linear: bias is Int": lambda t: linear(t.x, t.w, t.x[0, :32].int()),
    "linear: activation is 'tanh', but must be one of gelu_tanh": lambda t: linear(
        t.x, t.w, activation="tanh"
    ),
    "linear: precision is 'w8', but must be one of w4a16, w4a8": lambda t: linear(t.x, t.w, precision="w8"),
    "linear: alpha is inf, but must be finite": lambda t: linear(t.x, t.w, alpha=1e39),
    "linear: input_scale is -1, but must be finite": lambda t: linear(t.x, t.w, input_scale=-1),
    "linear: input_scale is [2], but must be one": lambda t: linear(t.x, t.w, input_scale=t.one.repeat(2)),
    "linear: out_dtype is Double": lambda t: linear(t.x, t.w, out_dtype=torch.float64),
    "linear: config is 'best', but this device has": lambda t: linear(t.x, t.w, config="best"),
    "linear: smooth is [1, 32], but must be one row": lambda t: linear(t.x, t.w, smooth=t.y[0]),
    "linear: smooth is given, but x is nvfp4": lambda t: linear(quantize(t.x), t.w, smooth=t.x[0]),
    "linear: residual is [2, 64], but the result is [2, 32]": lambda t: linear(t.x, t.w, residual=t.x),
    "linear: residual_gate is given, but residual is not": lambda t: linear(t.x, t.w, residual_gate=t.y),
    "linear: residual_gate is [64], which does not broadcast": lambda t: linear(
        t.x, t.w, residual=t.y, residual_gate=t.x[0]
    ),
    "linear: amax is BFloat16, but must be Float": lambda t: linear(t.x, t.w, amax=t.y[0, 0]),
    "linear: amax is [2], but must be one number": lambda t: linear(t.x, t.w, amax=t.one.repeat(2)),
    "linear: out is [1, 2, 32], but the result is [2, 32]": lambda t: linear(t.x, t.w, out=t.y[None]),
    "linear: out is [2, 32] with strides": lambda t: linear(t.x, t.w, out=t.y[0].expand(2, 32)),
    "linear: out is torch.bfloat16, but out_dtype": lambda t: linear(t.x, t.w, out=t.y, out_dtype=torch.half),
    "linear: out is a Tensor, but with out_format": lambda t: linear(t.x, t.w, out=t.y, out_format="fp8"),
    "linear: out is nvfp4, but out_format is 'fp8'": lambda t: linear(t.x, t.w, out=t.q, out_format="fp8"),
    "linear: out.global_scale is [], but must hold one for each row": lambda t: linear(t.x, t.w, out=t.q),
    "linear: out shares memory with x": lambda t: linear(t.q, t.w.narrow(1, 0, 32), out=t.q, out_scale=1.0),
    "linear: out_format is 'int4', but must be one of": lambda t: linear(t.x, t.w, out_format="int4"),
    "linear: out_scale is given, but out_format is not": lambda t: linear(t.x, t.w, out_scale=1.0),
    "linear: out_scale is a str, but must be a number": lambda t: linear(t.x, t.w, out=t.q, out_scale="1"),
    "linear: out_scale is 0, but must be positive": lambda t: linear(t.x, t.w, out=t.q, out_scale=0),
    "linear: out_scale is [3], but for [2, 32]": lambda t: linear(
        t.x, t.w, out=t.q, out_scale=t.one.repeat(3)
    ),
    "linear: out_scale is given, but w4a8": lambda t: linear(t.x, t.w, out_format="w4a8", out_scale=1.0),
    "linear: x has 32 columns": lambda t: plan_linear(t.y, t.w),
    "gated_linear: the result has 16 columns, but mxfp4 needs": lambda t: gated_linear(
        t.x, t.w, out_format="mxfp4"
    ),
    "gated_linear: w is [31, 64], but a gate needs": lambda t: gated_linear(t.x, t.w.narrow(0, 0, 31)),
    "gated_linear: w is [32, 64], but a gate needs": lambda t: gated_linear(t.x, t.w, interleave=32),
    "gated_linear: interleave is 3, but must be a power": lambda t: gated_linear(t.x, t.w, interleave=3),
    "gated_linear: interleave is 0, but must be a power": lambda t: gated_linear(t.x, t.w, interleave=0),
    "gated_linear: clamp is -1, but must be positive": lambda t: gated_linear(
        t.x, t.w, clamp=-1, preactivation_out=t.y
    ),
    "gated_linear: gate_alpha is nan": lambda t: gated_linear(t.x, t.w, gate_alpha=torch.nan),
    "gated_linear: up_offset is inf": lambda t: gated_linear(t.x, t.w, up_offset=torch.inf),
    "gated_linear: preactivation_out is [2, 64], but the product is [2, 32]": lambda t: gated_linear(
        t.x, t.w, preactivation_out=t.x
    ),
    "layer_norm: x is a QTensor": lambda t: layer_norm(t.w),
    "layer_norm: x is [], but needs at least one dimension": lambda t: layer_norm(t.x[0, 0]),
    "layer_norm: eps is -1, but must be finite": lambda t: layer_norm(t.y, eps=-1, out=t.y),
    "layer_norm: weight is [1, 32], but must be one row": lambda t: layer_norm(t.x, t.y[0]),
    "layer_norm: bias is [2, 64], but must have one dimension": lambda t: layer_norm(t.x, None, t.x),
    "layer_norm: scale is [2, 64], which does not broadcast": lambda t: layer_norm(
        t.x.repeat(2, 1), scale=t.x
    ),
    "layer_norm: shift is nvfp4, but must be": lambda t: layer_norm(t.y, shift=t.q),
    "rms_norm: residual is [2, 32], but x is [2, 64]": lambda t: rms_norm(t.x, residual=t.y),
    "rms_norm: sum is given, but residual is not": lambda t: rms_norm(t.y, sum_out=t.y),
    "rms_norm: out is [2, 32], but the result is [2, 64]": lambda t: rms_norm(t.x, out=t.q, out_scale=1.0),
    "rms_norm: out is torch.float32, but x is": lambda t: rms_norm(t.x, out=t.x.float()),
    "rms_norm: weight is on meta": lambda t: rms_norm(t.x, t.x[0].to("meta")),
    "quantize: element is 'e5m2', but nvfp4 has e2m1": lambda t: quantize(t.x, element="e5m2"),
    "quantize: block is 16, but fp8 has no blocks": lambda t: quantize(t.x, "fp8", block=16),
    "from_parts: scales is [32, 4], but fp8 has only": lambda t: from_parts(t.codes, t.scales, format="fp8"),
    "from_parts: scales is None, but mxfp8": lambda t: from_parts(t.codes, None, format="mxfp8"),
    "linear_scales: q is fp8": lambda t: quantize(t.x, "fp8").linear_scales(),
    "cat: tensors[1].element is e5m2": lambda t: cat(
        [quantize(t.x, "fp8"), quantize(t.x, "fp8", element="e5m2")]
    ),
    "quantize: x has 40 columns, but nvfp4 needs a multiple of 16": lambda t: quantize(t.x[:, :40]),
    "quantize: x has 48 columns, but mxfp4 needs a multiple of 32": lambda t: quantize(t.x[:, :48], "mxfp4"),
    "quantize: x is Long": lambda t: quantize(t.x.long()),
    "quantize: x is a QTensor": lambda t: quantize(t.w),
    "quantize: x is [2, 64], but a stack has three dimensions": lambda t: quantize(t.x, stacked=True),
    "quantize: format is 'int4', but must be one of nvfp4, mxfp4, mxfp8, fp8, w4a8": lambda t: quantize(
        t.x, "int4"
    ),
    "quantize: block is 32, but nvfp4 has blocks of 16": lambda t: quantize(t.x, block=32),
    "quantize: block is 16, but w4a8": lambda t: quantize(t.x, "w4a8", block=16),
    "quantize: global_scale is 0, but must be positive": lambda t: quantize(t.x, global_scale=0),
    "quantize: global_scale is 1e-60, but must be positive": lambda t: quantize(t.x, global_scale=1e-60),
    "quantize: global_scale is a str, but must be a number": lambda t: quantize(t.x, global_scale="1"),
    "quantize: global_scale is nan": lambda t: quantize(t.x, global_scale=torch.nan),
    "quantize: global_scale is [3], but for [2, 64] must": lambda t: quantize(t.x, "nvfp4", t.one.repeat(3)),
    "quantize: global_scale is given, but w4a8": lambda t: quantize(t.x, "w4a8", 1.0),
    "from_parts: scales has byte 0x7F at row 7, block 1, which is NaN": lambda t: from_parts(
        t.codes, with_byte(t.scales, 0x7F)
    ),
    "from_parts: scales has byte 0xB8 at matrix 0, row 7, block 1, which is negative": lambda t: from_parts(
        t.stack.codes, with_byte(t.stack.linear_scales(), 0xB8)
    ),
    "from_parts: scales has byte 0xFF at row 7, block 1, which is NaN": lambda t: from_parts(
        t.codes, with_byte(t.scales[:, :2], 255), format="mxfp4"
    ),
    "from_parts: global_scale is -1 at index 0": lambda t: from_parts(t.codes, t.scales, -t.one),
    "from_parts: global_scale is inf": lambda t: from_parts(
        t.codes, t.scales, t.one / 0, global_divides=True
    ),
    "from_parts: global_scale is 0.0": lambda t: from_parts(
        t.codes, t.scales, 0 * t.one, global_divides=True
    ),
    "from_parts: codes is torch.int32": lambda t: from_parts(t.codes.int(), t.scales),
    "from_parts: codes is [32], but must be [N, K/2]": lambda t: from_parts(t.codes[0], t.scales),
    "from_parts: codes hold 40 columns": lambda t: from_parts(t.codes[:, :20], t.scales),
    "from_parts: scales is torch.float32": lambda t: from_parts(t.codes, t.scales.float()),
    "from_parts: scales is [4, 32], but [32, 64] in blocks of 16": lambda t: from_parts(
        t.codes, t.scales.t()
    ),
    "from_parts: scales is [32, 4], but": lambda t: from_parts(t.codes, t.scales, scale_layout="tiled"),
    "from_parts: scale_layout is 'rows'": lambda t: from_parts(t.codes, t.scales, scale_layout="rows"),
    "from_parts: format is 'w4a8'": lambda t: from_parts(t.codes, t.scales, format="w4a8"),
    "dequantize: dtype is Char": lambda t: t.w.dequantize(torch.int8),
    "linear_scales: q is w4a8": lambda t: quantize(t.x, "w4a8").linear_scales(),
    "to: device is torch.float16": lambda t: t.w.to(torch.float16),
    "cat: tensors is empty": lambda t: cat([]),
    "cat: tensors[1] is a Tensor": lambda t: cat([t.w, t.x]),
    "cat: tensors[1].format is mxfp4": lambda t: cat([t.w, quantize(t.x, "mxfp4")]),
    "cat: tensors[1] is [2, 32] and tensors[0] is [32, 64]": lambda t: cat([t.w, quantize(t.x[:, :32])]),
    "stack: tensors[1] is [2, 64] and tensors[0] is [32, 64]": lambda t: stack([t.w, quantize(t.x)]),
    "narrow: dim is 2, but the tensor is [32, 64]": lambda t: t.w.narrow(2, 0, 1),
    "narrow: start is 30 and length is 3, but dim 0 has size 32": lambda t: t.w.narrow(0, 30, 3),
    "narrow: start is 8 and length is 16, but along K": lambda t: t.w.narrow(1, 8, 16),
    "narrow: dim is the last, but the rows of w4a8": lambda t: quantize(t.x, "w4a8").narrow(1, 0, 32),
}


@pytest.fixture(scope="module")
def good(device):
    w = constant_weights(device, 32, 64)
    parts = {"codes": w.codes, "scales": w.linear_scales(), "one": w.global_scale}
    y = ones(device, 2, 32)
    return SimpleNamespace(x=ones(device, 2), y=y, q=quantize(y), w=w, stack=stack([w, w]), **parts)


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(good, message):
    with pytest.raises(ValueError, match="^" + re.escape(message)):
        REFUSALS[message](good)
    assert (linear(good.x, good.w) == 64).all()
    assert (good.y == 1).all()
    assert torch.allclose(good.q.dequantize(), good.y.float())


def test_the_cpu_checks_scales_in_tensors():
    with pytest.raises(ValueError, match="global_scale is -2 at index 1, but must be positive"):
        quantize(ones("cpu", 2), global_scale=torch.tensor([1.0, -2.0]))
    with pytest.raises(ValueError, match="input_scale is nan"):
        linear(ones("cpu"), constant_weights("cpu"), precision="w4a4", input_scale=torch.tensor(torch.nan))


def test_a_gpu_gives_nan_for_a_bad_scale_in_a_tensor(gpu):
    bad = torch.tensor(-1.0, device=gpu)
    assert quantize(ones(gpu), global_scale=bad).dequantize().isnan().all()
    assert linear(ones(gpu), constant_weights(gpu), precision="w4a4", input_scale=bad).isnan().all()


def test_mixed_devices(gpu):
    x, w, host_x, host_w = ones(gpu), constant_weights(gpu), ones("cpu"), constant_weights("cpu")
    for message, call in {
        "w is on cpu, but x is on cuda:0": lambda: linear(x, host_w),
        "w is on cuda:0, but x is on cpu": lambda: linear(host_x, w),
        "w.scales is on cpu": lambda: linear(x, replace(w, scales=host_w.scales)),
        "bias is on cpu": lambda: linear(x, w, host_x[0]),
        "input_scale is on cpu": lambda: linear(x, w, input_scale=host_w.global_scale),
        "global_scale is on cpu": lambda: quantize(x, global_scale=host_w.global_scale),
        "scales is on cpu, but codes is on cuda:0": lambda: from_parts(w.codes, host_w.linear_scales()),
        "device is cpu": lambda: cat([w, host_w]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
