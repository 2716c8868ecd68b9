"""Each dialect loads with exactly its codes and scales."""

import json

import pytest
import torch

import fourge
from checkpoint_files import (
    E4M3,
    E8M0,
    assert_holds,
    comfy_mark,
    comfyui,
    compressed,
    compressed_config,
    modelopt,
    modelopt_config,
    ones,
    random_fp4,
    tiled,
    write,
    write_gguf,
)
from fourge.checkpoints import load_weights, open_checkpoint

COMFY_HEADER = {"_quantization_metadata": json.dumps({"layers": {"a": {"format": "nvfp4"}}})}
MODELOPT_HEADER = {"quantization_config": json.dumps(modelopt_config()["quantization_config"])}


def product(weight, x=None, **options):
    """The one value that all outputs have."""
    x = torch.ones(1, weight.shape[-1]) if x is None else x
    (value,) = fourge.linear(x.to(weight.device), weight, **options).unique().tolist()
    return value


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize(
    ("dialect", "tensors_of", "config"),
    [("modelopt", modelopt, modelopt_config), ("compressed-tensors", compressed, compressed_config)],
)
def test_folders_keep_codes_and_scales(tmp_path, device, shards, format, dialect, tensors_of, config):
    weight = random_fp4(130, 96, g=0.3 if format == "nvfp4" else 1, format=format)
    plain = {"a.bias": torch.randn(130).half(), "attn.k_scale": torch.tensor(2.0), "none": torch.ones(0, 3)}
    write(tmp_path, tensors_of("a", weight) | plain, config(format.upper()), shards=shards)
    weights = load_weights(tmp_path, device=device)
    assert weights.keys() == {"a.weight", *plain}
    assert {value.device.type for value in weights.values()} == {device}
    assert_holds(weights["a.weight"], weight)
    for name, tensor in plain.items():
        torch.testing.assert_close(weights[name].cpu(), tensor, rtol=0, atol=0)
    checkpoint = open_checkpoint(tmp_path)
    entry = checkpoint.entries["a.weight"]
    assert (checkpoint.dialect, entry.kind, entry.shape, entry.format) == (
        dialect,
        "matrix",
        (130, 96),
        format,
    )


def test_one_global_scale_multiplies_and_the_other_divides(tmp_path, device):
    write(tmp_path / "m", modelopt("a", ones(), weight_scale_2=0.25, input_scale=0.5), modelopt_config())
    tensors = compressed("a", ones(), weight_global_scale=[4.0], input_global_scale=[2.0])
    write(tmp_path / "c", tensors, compressed_config(activations=True))
    for folder in "mc":
        weights = load_weights(tmp_path / folder, device=device)
        assert (product(weights["a.weight"]), weights["a.input_scale"].item()) == (16, 0.5)
        assert open_checkpoint(tmp_path / folder).precision == "w4a8"


@pytest.mark.parametrize(
    ("tensors_of", "config"), [(modelopt, modelopt_config("W4A16_NVFP4")), (compressed, compressed_config())]
)
def test_weight_only_recipes_default_to_w4a16(tmp_path, tensors_of, config):
    assert open_checkpoint(write(tmp_path, tensors_of("a", ones()), config)).precision == "w4a16"


@pytest.mark.parametrize(
    "tensors",
    [
        modelopt("a", ones()),
        modelopt("a", ones(), input_scale=0.0),
        compressed("a", ones(), input_global_scale=[0.0]),
        compressed("a", ones(), input_global_scale=[torch.inf]),
    ],
)
def test_a_missing_or_zero_input_scale_is_dynamic(tmp_path, device, tensors):
    value, input_scale, _ = open_checkpoint(write(tmp_path, tensors)).read("a.weight", device)
    assert input_scale is None
    assert product(value, precision="w4a4") == pytest.approx(64, rel=1e-4)


def test_an_exclusion_matches_whole_names(tmp_path):
    tensors = modelopt("mlp.gate_proj", ones()) | {"mlp.gate.weight": torch.ones(4, 64)}
    write(tmp_path, tensors, {})
    sidecar = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["mlp.gate", "lm_head*"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(sidecar))
    checkpoint = open_checkpoint(tmp_path)
    formats = {name: entry.format for name, entry in checkpoint.entries.items()}
    assert formats == {"mlp.gate_proj.weight": "nvfp4", "mlp.gate.weight": None}
    assert (checkpoint.suspects, checkpoint.precision) == ([], "w4a8")


@pytest.mark.parametrize(
    ("tensors_of", "config", "suspect"),
    [
        (modelopt, modelopt_config(ignore=["layers.*"]), "configuration excludes it"),
        (modelopt, modelopt_config("FP8"), "is nvfp4, but the configuration says FP8"),
        (compressed, compressed_config(ignore=["re:.*0$"]), "configuration ignores it"),
    ],
)
def test_tensors_are_trusted_over_the_configuration(tmp_path, tensors_of, config, suspect):
    write(tmp_path, tensors_of("layers.0", ones()), config)
    with pytest.warns(UserWarning, match=f"'layers.0.weight' .*{suspect}"):
        assert product(load_weights(tmp_path)["layers.0.weight"]) == 64


def test_eight_bit_layers_beside_four_bit_ones(tmp_path, device):
    fp8 = {"f.weight": torch.ones(64, 64).to(E4M3), "f.weight_scale": torch.tensor(0.5)}
    rows = {"r.weight": torch.ones(64, 64).to(E4M3), "r.weight_scale": torch.full((64, 1), 2.0).bfloat16()}
    mx = {"m.weight": torch.ones(64, 64).to(E4M3), "m.weight_scale": torch.full((64, 2), 125).byte()}
    algorithms = {"f": "FP8", "m": "MXFP8", "a": "NVFP4", "mlp.experts": "W4A16_NVFP4"}
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    tensors = fp8 | rows | mx | modelopt("a", ones()) | modelopt("mlp.experts.0.x", ones())
    write(tmp_path, tensors, modelopt_config("MIXED_PRECISION", quantized_layers=layers))
    weights = load_weights(tmp_path, device=device)
    found = [(weights[f"{name}.weight"].format, product(weights[f"{name}.weight"])) for name in "farm"]
    assert found == [("fp8", 32), ("nvfp4", 64), ("fp8", 128), ("mxfp8", 16)]
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.entries["a.weight"].precision == "w4a8"
    assert checkpoint.entries["mlp.experts.0.x.weight"].precision == checkpoint.precision == "w4a16"


def test_awq_smoothing_comes_with_its_weight(tmp_path):
    smooth = torch.rand(64).bfloat16()
    write(tmp_path, modelopt("a", ones(), pre_quant_scale=smooth), modelopt_config("NVFP4_AWQ"))
    assert torch.equal(open_checkpoint(tmp_path).read("a.weight").smooth, smooth)
    assert torch.equal(load_weights(tmp_path)["a.pre_quant_scale"], smooth)


def test_codes_may_have_their_own_type(tmp_path):
    weight = random_fp4(8, 32)
    write(tmp_path, modelopt("a", weight) | {"a.weight": weight.codes.view(torch.float4_e2m1fn_x2)})
    assert_holds(load_weights(tmp_path)["a.weight"], weight)


def test_a_single_file_without_configuration_is_settled_by_its_shapes(tmp_path):
    weight = random_fp4(128, 64)
    file = write(tmp_path, modelopt("a", weight) | modelopt("b", ones())) / "model.safetensors"
    weights = load_weights(file)
    assert weights["b.weight"].shape == (64, 64)
    assert_holds(weights["a.weight"], weight)


@pytest.mark.parametrize("shape", [(128, 64), (144, 80)])
@pytest.mark.parametrize("scale_type", [E4M3, torch.uint8])
@pytest.mark.parametrize("mark", ["header", "prefixed header", "tensor"])
def test_comfyui(tmp_path, shape, scale_type, mark):
    weight, module = random_fp4(*shape, g=0.5), "model.diffusion_model.a" if "prefixed" in mark else "a"
    tensors = comfyui(module, weight, weight_scale=tiled(weight.scales).view(scale_type))
    tensors |= {"cast.weight": torch.ones(4, 4).to(E4M3)}
    if mark == "tensor":
        tensors["a.comfy_quant"] = comfy_mark()
    write(tmp_path, tensors, metadata=None if mark == "tensor" else COMFY_HEADER)
    weights = load_weights(tmp_path)
    assert weights.keys() == {f"{module}.weight", "cast.weight"}
    assert_holds(weights[f"{module}.weight"], weight)
    checkpoint = open_checkpoint(tmp_path)
    assert (checkpoint.dialect, checkpoint.entries[f"{module}.weight"].padded) == ("comfyui", True)


@pytest.mark.parametrize(("high_nibble_first", "expected"), [(False, 1), (True, 6)])
def test_the_nibble_order_can_be_given(tmp_path, high_nibble_first, expected):
    write(tmp_path, modelopt("a", ones(128, 64), weight=torch.full((128, 32), 0x72, dtype=torch.uint8)))
    weights = load_weights(tmp_path, high_nibble_first=high_nibble_first, scale_layout="tiled")
    assert product(weights["a.weight"], torch.eye(1, 64)) == expected


@pytest.mark.parametrize(
    ("shape", "metadata", "question"),
    [
        ((128, 64), None, "nibble order and scale layout"),
        ((64, 64), None, "nibble order"),
        ((128, 64), MODELOPT_HEADER, "scale layout"),
        ((128, 64), MODELOPT_HEADER | COMFY_HEADER, "nibble order and scale layout"),
        ((64, 64), MODELOPT_HEADER | COMFY_HEADER, "nibble order"),
    ],
)
def test_an_open_order_is_refused(tmp_path, shape, metadata, question):
    weight = random_fp4(*shape)
    write(tmp_path, comfyui("a", weight), metadata=metadata)
    with pytest.raises(
        ValueError, match=f"model.safetensors.*'a.weight'.*ambiguous {question}, .*give high_"
    ):
        load_weights(tmp_path)
    assert_holds(load_weights(tmp_path, high_nibble_first=True, scale_layout="tiled")["a.weight"], weight)


def test_a_neighbours_configuration_settles_nothing(tmp_path):
    write(tmp_path, comfyui("a", ones(128, 64)))
    (tmp_path / "model.safetensors").rename(tmp_path / "flux.safetensors")
    write(tmp_path, modelopt("a", ones(128, 64)), modelopt_config())
    assert product(load_weights(tmp_path / "model.safetensors")["a.weight"]) == 64
    with pytest.raises(ValueError, match="ambiguous"):
        load_weights(tmp_path / "flux.safetensors")


@pytest.mark.parametrize("swizzled", [False, True])
def test_torchao(tmp_path, swizzled):
    weight = random_fp4(128, 64, g=0.125)
    scales = tiled(weight.scales).view(32, 16) if swizzled else weight.scales
    parts = {"qdata": weight.codes, "scale": scales.view(E4M3), "per_tensor_scale": torch.tensor(0.125)}
    description = {"_type": "NVFP4Tensor", "_data": {"is_swizzled_scales": swizzled}}
    metadata = {"a.weight": json.dumps(description | {"_tensor_data_names": list(parts)})}
    tensors = {f"a._weight_{name}": part for name, part in parts.items()}
    assert_holds(load_weights(write(tmp_path, tensors, metadata=metadata))["a.weight"], weight)
    del tensors["a._weight_per_tensor_scale"]
    with pytest.raises(ValueError, match=r"'a\._weight_per_tensor_scale', which is missing"):
        load_weights(write(tmp_path, tensors, metadata=metadata))


def test_gguf(tmp_path, device):
    nv, mx, stack = random_fp4(5, 128, g=0.25), random_fp4(3, 96, format="mxfp4"), random_fp4(2, 3, 64)
    with_nan = nv._replace(scales=nv.scales.clone())
    nv.scales[1, 2], with_nan.scales[1, 2] = 0, 0x7F
    tensors = {
        "nv.weight": with_nan,
        "nv.scale": torch.tensor([0.25]),
        "mx.weight": mx,
        "norm": torch.ones(7),
    }
    tensors |= {"exps.weight": stack, "exps.scale": torch.tensor([2.0, 4.0])}
    weights = load_weights(write_gguf(tmp_path / "m.gguf", tensors), device=device)
    assert weights.keys() == {"nv.weight", "mx.weight", "exps.weight", "norm"}
    assert_holds(weights["nv.weight"], nv)
    assert_holds(weights["mx.weight"], mx)
    assert_holds(weights["exps.weight"], stack._replace(g=torch.tensor([2.0, 4.0]).view(2, 1, 1)))
    last = open_checkpoint(tmp_path).read("exps.weight", experts=range(1, 2)).value
    assert torch.equal(last.dequantize(), weights["exps.weight"].dequantize()[1:].cpu())


def test_a_split_gguf_file_loads_whole(tmp_path):
    first = write_gguf(tmp_path / "m-00001-of-00002.gguf", {"a.weight": ones()})
    with pytest.raises(OSError, match=r"m-00002-of-00002\.gguf: this shard is missing"):
        load_weights(first)
    write_gguf(tmp_path / "m-00002-of-00002.gguf", {"a.scale": torch.tensor([0.5])})
    assert product(load_weights(first)["a.weight"]) == 32


@pytest.mark.parametrize(("byte", "expected"), [(120, 0.5), (134, 8192), (140, 524288)])
def test_deepseek_experts_with_e8m0_scales(tmp_path, device, byte, expected):
    tensors = {
        "w1.weight": ones().codes.view(torch.int8),
        "w1.scale": torch.full((64, 2), byte).byte().view(E8M0),
    }
    write(tmp_path, tensors, {"quantization_config": {"quant_method": "fp8"}})
    assert product(load_weights(tmp_path, device=device)["w1.weight"]) == expected


@pytest.mark.parametrize("scale_type", [E8M0, torch.float32])
def test_deepseek_fp8_blocks_become_mxfp8_exactly(tmp_path, scale_type):
    codes, scales = torch.randn(130, 288).to(E4M3), 2.0 ** torch.arange(-3.0, 3).view(2, 3)
    recipe = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    tensors = {"wq.weight": codes, "wq.scale": scales.to(scale_type), "hc.scale": torch.ones(3)}
    weights = load_weights(write(tmp_path, tensors, {"quantization_config": recipe}))
    assert (weights.keys(), weights["wq.weight"].format) == ({"wq.weight", "hc.scale"}, "mxfp8")
    expected = codes.float() * torch.kron(scales, torch.ones(128, 128))[:130, :288]
    assert torch.equal(weights["wq.weight"].dequantize(), expected)


def test_modelopts_layers_beside_deepseeks(tmp_path):
    fp8 = {"wq.weight": torch.ones(64, 64).to(E4M3), "wq.scale": torch.tensor([[0.5]]).to(E8M0)}
    config = {"quantization_config": {"quant_method": "fp8", "quant_algo": "NVFP4"}}
    weights = load_weights(write(tmp_path, fp8 | modelopt("w1", ones(128, 64)), config))
    assert (product(weights["wq.weight"]), product(weights["w1.weight"])) == (32, 64)


def test_fp8_blocks_with_any_scales_are_expanded_and_named(tmp_path):
    codes, scales = torch.randn(130, 256).to(E4M3), torch.rand(2, 2)
    write(
        tmp_path, {"a.weight": codes, "a.weight_scale": scales.view(2, 1, 2, 1)}, modelopt_config("FP8_PB_WO")
    )
    with pytest.warns(UserWarning, match=r"'a\.weight' is expanded to bf16"):
        weight = load_weights(tmp_path)["a.weight"]
    assert torch.equal(weight, (codes.float() * torch.kron(scales, torch.ones(128, 128))[:130]).bfloat16())


def test_a_plain_checkpoint_loads_as_it_is(tmp_path):
    tensors = {"a.weight": torch.randn(3, 5), "mask": torch.tensor([True, False]), "step": torch.tensor(7)}
    torch.testing.assert_close(load_weights(write(tmp_path, tensors)), tensors, rtol=0, atol=0)
    assert open_checkpoint(tmp_path).dialect == "plain"


def test_loaded_weights_outlive_their_file(tmp_path):
    weight = random_fp4(64, 64)
    loaded = load_weights(write(tmp_path, modelopt("a", weight)))["a.weight"]
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert_holds(loaded, weight)
