"""Experts come out as stacks, however they are stored."""

import os
from unittest import mock

import pytest
import torch

from checkpoint_files import (
    E4M3,
    E8M0,
    assert_holds,
    compressed,
    compressed_config,
    modelopt,
    modelopt_config,
    ones,
    random_fp4,
    write,
)
from fourge.checkpoints import load_weights, open_checkpoint

COUNT, HIDDEN, INNER = 4, 64, 96
NAMES = ("gate_proj", "up_proj", "down_proj")


def deepseek(module, weight):
    return {f"{module}.weight": weight.codes.view(torch.int8), f"{module}.scale": weight.scales.view(E8M0)}


def one_by_one(tensors_of, names=NAMES, format="nvfp4"):
    """The tensors, and each projection's values."""
    tensors, values = {}, [[] for _ in names]
    for expert in range(COUNT):
        for index, name in enumerate(names):
            shape = (HIDDEN, INNER) if name == names[-1] else (INNER, HIDDEN)
            g = 2.0 ** (index - expert) if format == "nvfp4" else 1
            weight = random_fp4(*shape, g=g, format=format, seed=3 * expert + index)
            tensors |= tensors_of(f"mlp.experts.{expert}.{name}", weight)
            values[index].append(weight.values.float())
    return tensors, [torch.stack(projection) for projection in values]


@pytest.mark.parametrize(
    ("tensors_of", "names", "format"),
    [
        (modelopt, NAMES, "nvfp4"),
        (modelopt, NAMES[1:], "nvfp4"),
        (compressed, NAMES, "nvfp4"),
        (compressed, ("w1", "w3", "w2"), "mxfp4"),
        (deepseek, ("w1", "w3", "w2"), "mxfp4"),
    ],
)
def test_experts_stored_one_by_one(tmp_path, device, tensors_of, names, format):
    tensors, (*first, down) = one_by_one(tensors_of, names, format)
    checkpoint = open_checkpoint(write(tmp_path, tensors, shards=2))
    experts = checkpoint.experts["mlp.experts"]
    assert (experts.count, experts.gated, experts.interleave) == (COUNT, len(names) == 3, None)
    assert {entry.name for entry in experts.entries} == checkpoint.entries.keys()
    for chosen in (None, range(1, 3)):
        read, where = experts.read(chosen, device), list(chosen or range(COUNT))
        assert torch.equal(read.gate_up.value.dequantize().cpu(), torch.cat(first, 1)[where])
        assert torch.equal(read.down.value.dequantize().cpu(), down[where])
        assert read.down.value.global_scale.shape == (len(where),)
        assert read.gate_up_bias is read.gate_up.input_scale is None


def test_compressed_experts_keep_their_own_scales_and_biases(tmp_path):
    tensors = {}
    for expert, g in enumerate((4.0, 2.0)):
        for index, name in enumerate(NAMES):
            parts = {"weight_global_scale": [g], "input_global_scale": [g * 2**index]}
            bias = torch.full((64,), 10.0 * expert + index)
            tensors |= compressed(f"experts.{expert}.{name}", ones(), bias=bias, **parts)
    write(tmp_path, tensors, compressed_config(activations=True))
    weights = load_weights(tmp_path)
    assert [weights[f"experts.{e}.up_proj.weight"].dequantize().unique().item() for e in (0, 1)] == [
        0.25,
        0.5,
    ]
    experts = open_checkpoint(tmp_path).experts["experts"]
    gate_up, down, gate_up_bias, down_bias = experts.read()
    assert gate_up.value.global_scale.tolist() == down.value.global_scale.tolist() == [0.25, 0.5]
    assert (gate_up.input_scale.tolist(), down.input_scale.tolist()) == ([0.25, 0.5], [1 / 16, 1 / 8])
    assert (gate_up_bias[:, ::64].tolist(), down_bias[:, 0].tolist()) == ([[0, 1], [10, 11]], [2, 12])
    assert experts.precision == "w4a8"


def test_gpt_oss(tmp_path, device):
    weights = {
        "gate_up_proj": random_fp4(COUNT, 2 * INNER, HIDDEN, format="mxfp4"),
        "down_proj": random_fp4(COUNT, HIDDEN, INNER, format="mxfp4"),
    }
    tensors = {}
    for name, weight in weights.items():
        tensors[f"mlp.experts.{name}_blocks"] = weight.codes.unflatten(-1, (-1, 16))
        tensors[f"mlp.experts.{name}_scales"] = weight.scales
        tensors[f"mlp.experts.{name}_bias"] = torch.randn(weight.scales.shape[:2]).bfloat16()
    write(tmp_path, tensors, {"quantization_config": {"quant_method": "mxfp4"}}, shards=2)
    loaded = load_weights(tmp_path, device=device)
    for name, weight in weights.items():
        assert_holds(loaded[f"mlp.experts.{name}"], weight)
    checkpoint = open_checkpoint(tmp_path)
    experts = checkpoint.experts["mlp.experts"]
    assert (checkpoint.dialect, checkpoint.precision, experts.interleave) == ("gpt-oss", "w4a16", 1)
    read = experts.read(range(2, 4), device)
    assert torch.equal(read.gate_up.value.dequantize().cpu(), weights["gate_up_proj"].values[2:].float())
    assert torch.equal(read.down_bias.cpu(), tensors["mlp.experts.down_proj_bias"][2:])


@pytest.mark.parametrize("transposed", [True, False])
def test_modelopt_stacks(tmp_path, transposed):
    weight = random_fp4(COUNT, 2 * INNER, HIDDEN, g=0.5)
    fp8 = torch.randn(COUNT, HIDDEN, INNER).to(E4M3)
    turned = (lambda tensor: tensor.mT) if transposed else (lambda tensor: tensor)
    tensors = {
        "experts.gate_up_proj": turned(weight.codes),
        "experts.gate_up_proj_weight_scale": turned(weight.typed_scales),
        "experts.gate_up_proj_weight_scale_2": torch.tensor(0.5),
        "experts.gate_up_proj_input_scale": torch.tensor(3.0),
        "experts.down_proj": turned(fp8),
        "experts.down_proj_weight_scale": torch.tensor(2.0),
    }
    config = modelopt_config("MIXED_PRECISION") | {"model_type": "llama4" if transposed else "qwen3_moe"}
    loaded = load_weights(write(tmp_path, tensors, config))
    assert_holds(loaded["experts.gate_up_proj"], weight)
    assert loaded["experts.gate_up_proj_input_scale"] == 3
    read = open_checkpoint(tmp_path).experts["experts"].read(range(3, 4))
    assert torch.equal(read.gate_up.value.dequantize(), weight.values[3:].float())
    assert torch.equal(read.down.value.dequantize(), 2 * fp8[3:].float())


def test_a_transposed_stack_of_many_tiles(tmp_path):
    weight = random_fp4(2, 150, 1200)
    tensors = {
        "experts.down_proj": weight.codes.mT,
        "experts.down_proj_weight_scale": weight.typed_scales.mT,
        "experts.down_proj_weight_scale_2": torch.tensor(weight.g),
    }
    assert_holds(load_weights(write(tmp_path, tensors, modelopt_config()))["experts.down_proj"], weight)


def test_only_what_is_asked_for_is_read(tmp_path):
    tensors, _ = one_by_one(modelopt)
    write(tmp_path, tensors, modelopt_config())
    with mock.patch("os.preadv", wraps=os.preadv) as preadv:
        experts = open_checkpoint(tmp_path).experts["mlp.experts"]
        assert not preadv.called
        experts.read(range(1, 2))
    read = sum(len(call.args[1][0]) for call in preadv.call_args_list)
    assert read == sum(tensor.nbytes for tensor in tensors.values()) // COUNT
    with pytest.raises(ValueError, match=r"experts is range\(3, 5\), but must be a range within the 4"):
        experts.read(range(3, 5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name, tensor: None if ".2.up_proj" in name else tensor, "expert 2 is missing"),
        (lambda name, tensor: None if "down_proj" in name else tensor, "down projection is missing"),
        (
            lambda name, tensor: tensor[1:] if ".1.up" in name and tensor.dim() else tensor,
            r"1\.up_proj.*disagrees",
        ),
        (
            lambda name, tensor: (
                tensor.fill_(torch.nan) if name.endswith("3.up_proj.weight_scale") else tensor
            ),
            r"experts\.3\.up_proj\.weight_scale.*NaN",
        ),
    ],
)
def test_a_bad_expert_is_named(tmp_path, change, message):
    changed = {name: change(name, tensor) for name, tensor in one_by_one(modelopt)[0].items()}
    write(tmp_path, {name: tensor for name, tensor in changed.items() if tensor is not None})
    with pytest.raises(ValueError, match=message):
        open_checkpoint(tmp_path).experts["mlp.experts"].read()
