"""A bad argument to `moe`, `moe_down` or `route` raises ValueError, writes nothing and does no harm."""

import re
from types import SimpleNamespace

import pytest
import torch

import fourge
from moe_samples import Layer, experts
from samples import gaussian

LAYER = Layer(tokens=6, hidden=64, inner=32)


def routing(t, change):
    return {"expert_ids": change(t.expert_ids), "expert_weights": change(t.expert_weights)}


# From a good call's arguments to the changes that spoil it.
MOE = {
    "x is a NoneType, but must be a tensor": lambda t: {"x": None},
    "x is sparse, but must be a dense": lambda t: {"x": t.x.to_sparse()},
    "x is Double, but must be bf16, fp16 or fp32": lambda t: {"x": t.x.double()},
    "x is [], but needs at least one dimension": lambda t: {"x": t.x[0, 0]},
    "x has 48 columns, but gate_up is [4, 64, 64]": lambda t: {"x": t.x[:, :48]},
    "x was quantized with stacked=True": lambda t: {"x": fourge.quantize(t.x[None], stacked=True)},
    "x has 6 tokens, but expert_weights is [5, 2]": lambda t: routing(t, lambda part: part[:5]),
    "expert_ids is [3, 2, 2], but x is [2, 3, 64]": lambda t: (
        routing(t, lambda part: part.view(3, 2, 2)) | {"x": t.x.view(2, 3, 64)}
    ),
    "gate_up is a plain tensor of [4, 64, 64], but must be": lambda t: {"gate_up": t.gate_up.dequantize()},
    "gate_up is a list, but must be": lambda t: {"gate_up": [t.gate_up]},
    "down is a matrix of [6, 64], but must be [E, N, K]": lambda t: {"down": fourge.quantize(t.x)},
    "down is fp8, but must be nvfp4 or mxfp4": lambda t: {"down": experts(t.device, 4, 64, 32, "fp8")},
    "down is on meta, but x is on": lambda t: {"down": t.down.to("meta")},
    "down is [0, 64, 32], but there must be from 1 to 1024": lambda t: {"down": t.down.narrow(0, 0, 0)},
    "down is [1025, 64, 32], but there must be from 1 to 1024": lambda t: {
        "down": experts(t.device, 1025, 64, 32)
    },
    "down is [3, 64, 32], but gate_up is [4, 64, 64] with a gate": lambda t: {"down": t.down.narrow(0, 0, 3)},
    "down is [4, 64, 32], but gate_up is [4, 64, 64] without a gate": lambda t: {"gated": False},
    "gate_up is [4, 64, 64], but a gate needs its rows to be a multiple of 128": lambda t: {"interleave": 64},
    "interleave is 3, but must be a power of two": lambda t: {"interleave": 3},
    "clamp is -1, but must be positive": lambda t: {"clamp": -1},
    "gated is False, but interleave, up_first, clamp": lambda t: {"gated": False, "clamp": 7},
    "expert_ids is None, but must be a tensor": lambda t: {"expert_ids": None},
    "expert_ids has the type list, but must be Tensor": lambda t: {"expert_ids": t.expert_ids.tolist()},
    "expert_ids is Float, but must be int32 or int64": lambda t: {"expert_ids": t.expert_weights},
    "expert_weights is Int, but must be bf16": lambda t: {"expert_weights": t.expert_ids},
    "expert_weights is [6, 2], but expert_ids is [6, 1]": lambda t: {"expert_ids": t.expert_ids[:, :1]},
    "expert_weights is [], but needs at least one": lambda t: routing(t, lambda part: part[0, 0]),
    "expert_weights is [6, 34], but a token has at most 32": lambda t: routing(
        t, lambda part: part.repeat(1, 17)
    ),
    "gate_up_bias has 32 values, but gate_up is [4, 64, 64]": lambda t: {"gate_up_bias": t.x[:4, :32]},
    "down_bias is [6, 1, 64], but must be one row, or one for each": lambda t: {"down_bias": t.x},
    "down_bias is [1, 4, 64], but must be [N] or [E, N]": lambda t: {"down_bias": t.x[None, :4]},
    "gate_up_input_scale is a str, but must be a number or a tensor": lambda t: {"gate_up_input_scale": "1"},
    "gate_up_input_scale is -1, but must be finite": lambda t: {"gate_up_input_scale": -1},
    "down_input_scale is [3], but must be one number, or one for each of 4": lambda t: {
        "down_input_scale": t.x[0, :3]
    },
    "expert_counts is Long, but must be Int": lambda t: {"expert_counts": t.expert_counts.long()},
    "expert_counts is [3], but must be [4]": lambda t: {"expert_counts": t.expert_counts[:3]},
    "residual is [64], but the result is [6, 64]": lambda t: {"residual": t.x[0]},
    "out is [5, 64], but the result is [6, 64]": lambda t: {"out": t.out[:5]},
    "out is [6, 64] with strides": lambda t: {"out": t.out[:1].expand(6, 64)},
    "out has the type QTensor, but must be Tensor": lambda t: {"out": fourge.quantize(t.x)},
    "out is torch.bfloat16, but out_dtype is torch.float32": lambda t: {"out_dtype": torch.float32},
    "activation is 'tanh', but must be one of": lambda t: {"activation": "tanh"},
    "precision is 'w8', but must be one of": lambda t: {"precision": "w8"},
    "config is 'best', but this device has": lambda t: {"config": "best"},
}

MOE_DOWN = {
    "gate has 16 columns, but down is [4, 64, 32]": lambda t: {"gate": t.gate[..., :16], "up": None},
    "gate is [2, 6, 32], but expert_ids is [6, 2]": lambda t: {"gate": t.gate.view(2, 6, 32), "up": None},
    "gate is [6, 32], but must have a row for each of expert_weights": lambda t: {
        "gate": t.gate[:, 0],
        "up": None,
    },
    "up is [6, 1, 32], but gate is [6, 2, 32]": lambda t: {"up": t.up[:, :1]},
    "up is fp32, but gate is bf16": lambda t: {"up": t.up.float()},
    "up is given, but gate is nvfp4": lambda t: {"gate": fourge.quantize(t.gate)},
    "up has the type QTensor, but must be Tensor": lambda t: {"up": fourge.quantize(t.up)},
    "down is on meta, but gate is on": lambda t: {"down": t.down.to("meta")},
    "input_scale is [2], but must be one number, or one for each of 4": lambda t: {
        "input_scale": t.up[0, 0, :2]
    },
}

ROUTE = {
    "logits is None, but must be a tensor": lambda t: {"logits": None},
    "logits is Long, but must be bf16": lambda t: {"logits": t.logits.long()},
    "logits is [], but needs at least one dimension": lambda t: {"logits": t.logits[0, 0]},
    "logits is [3, 0], but there must be from 1 to 1024": lambda t: {"logits": t.logits[:, :0]},
    "logits is [3, 1088], but there must be from 1 to 1024": lambda t: {"logits": t.logits.repeat(1, 17)},
    "top_k is 33, but must be from 0 to 32": lambda t: {"top_k": 33},
    "top_k is -1, but must be from 0 to 32": lambda t: {"top_k": -1},
    "top_k has the type float, but must be int": lambda t: {"top_k": 2.0},
    "top_k is 4, but a token can choose among 3 experts": lambda t: {"logits": t.logits[:, :3]},
    "top_k is 4, but a token can choose among 2 experts": lambda t: {"groups": 32, "top_groups": 1},
    "scoring is 'relu', but must be one of softmax, sigmoid": lambda t: {"scoring": "relu"},
    "bias is [1, 8], but must be one row as wide as logits": lambda t: {"bias": t.logits[0, :8]},
    "bias is [3, 64], but must have one dimension": lambda t: {"bias": t.logits},
    "groups is 3, but must be from 1 to 32 and divide the 64 experts": lambda t: {"groups": 3},
    "groups is 0, but must be from 1 to 32": lambda t: {"groups": 0},
    "groups is 64, but must be from 1 to 32": lambda t: {"groups": 64},
    "groups is 4294967297, but must fit in 32 bits": lambda t: {"groups": 2**32 + 1},
    "top_groups is 5, but must be from 1 to groups, which is 4": lambda t: {"groups": 4, "top_groups": 5},
    "group_voters is 3, but must be 1 or 2": lambda t: {"group_voters": 3},
    "group_voters is 2, but a group has one expert": lambda t: {
        "logits": t.logits[:, :8],
        "groups": 8,
        "top_groups": 4,
    },
    "scale is nan, but must be finite": lambda t: {"scale": torch.nan},
}


def check_refusal(device, function, arguments, message, spoil):
    changes = spoil(SimpleNamespace(**arguments, device=device))
    with pytest.raises(ValueError, match="^" + re.escape(f"{function.__name__}: {message}")):
        function(**arguments | changes)
    for name in arguments.keys() & {"out", "expert_counts"}:
        assert (arguments[name] == 1).all()
    assert function(**arguments)[1].isfinite().all()


def moe_arguments(device):
    out = torch.ones(6, 64, dtype=torch.bfloat16, device=device)
    return LAYER.arguments(device) | {"out": out, "expert_counts": out.new_ones(4, dtype=torch.int32)}


@pytest.mark.parametrize("message", MOE)
def test_moe_refuses(device, message):
    check_refusal(device, fourge.moe, moe_arguments(device), message, MOE[message])


@pytest.mark.parametrize("message", MOE_DOWN)
def test_moe_down_refuses(device, message):
    arguments = LAYER.down_arguments(device) | {"out": moe_arguments(device)["out"]}
    check_refusal(device, fourge.moe_down, arguments, message, MOE_DOWN[message])


@pytest.mark.parametrize("message", ROUTE)
def test_route_refuses(device, message):
    check_refusal(
        device, fourge.route, {"logits": gaussian(device, 3, 64), "top_k": 4}, message, ROUTE[message]
    )


def test_the_cpu_checks_input_scales_in_tensors():
    message, scales = (
        "down_input_scale is inf at index 2, but must be finite",
        torch.tensor([1, 0, torch.inf, 1]),
    )
    check_refusal("cpu", fourge.moe, moe_arguments("cpu"), message, lambda t: {"down_input_scale": scales})


def test_all_tensors_are_on_one_device(gpu):
    for name in ("expert_ids", "expert_weights", "expert_counts", "out"):
        on_cpu = {name: moe_arguments("cpu")[name]}
        message = f"{name} is on cpu, but x is on cuda"
        check_refusal(gpu, fourge.moe, moe_arguments(gpu), message, lambda t, on_cpu=on_cpu: on_cpu)


def test_linear_refuses_a_sparse_x_and_a_string_for_a_scale(device):
    x = gaussian(device, 2, 64)
    arguments = {"x": x, "w": fourge.quantize(x)}
    check_refusal(device, fourge.linear, arguments, "x is sparse", lambda t: {"x": x.to_sparse()})
    check_refusal(device, fourge.linear, arguments, "input_scale is a str", lambda t: {"input_scale": "1"})
