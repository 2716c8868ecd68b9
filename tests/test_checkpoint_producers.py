"""Files written by each dialect's own package. A test is skipped without its package."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny_models
from checkpoint_files import E4M3, E8M0, gguf_blocks, random_fp4, write
from checkpoint_readers import assert_compressors_agree, assert_same_bytes, assert_values
from fourge.checkpoints import load_weights, open_checkpoint
from tiny_moe_models import moe_model


def error(values, original):
    return float((values.float() - original.float()).norm() / original.float().norm())


@pytest.fixture
def modelopt(monkeypatch):
    # ModelOpt 0.49 decorates functions with this as it is imported, and PyTorch 2.16 has dropped it.
    if not hasattr(torch.jit, "script"):
        monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    pytest.importorskip("modelopt.torch.export")
    return pytest.importorskip("modelopt.torch")


def export_with_modelopt(modelopt, model, recipe, folder):
    model = model.bfloat16()
    model.config.architectures = [type(model).__name__]
    original = copy.deepcopy(model.state_dict())
    recipe = copy.deepcopy(getattr(modelopt.quantization, recipe))
    model = modelopt.quantization.quantize(model, recipe, lambda model: model(torch.arange(64)[None]))
    modelopt.export.export_hf_checkpoint(model, export_dir=folder)
    return original, load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("recipe", "format", "precision"),
    [
        ("NVFP4_DEFAULT_CFG", "nvfp4", "w4a8"),
        ("W4A16_NVFP4_CFG", "nvfp4", "w4a16"),
        ("W4A8_NVFP4_FP8_CFG", "nvfp4", "w4a8"),
        ("W4A8_MXFP4_FP8_CFG", "mxfp4", "w4a8"),
        ("MXFP8_DEFAULT_CFG", "mxfp8", "w4a8"),
        ("FP8_DEFAULT_CFG", "fp8", "w4a8"),
        ("FP8_PER_CHANNEL_PER_TOKEN_CFG", "fp8", "w4a8"),
    ],
)
def test_modelopt_exports(tmp_path, modelopt, recipe, format, precision):
    original, raw = export_with_modelopt(modelopt, tiny_models.llama(), recipe, tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert (checkpoint.dialect, checkpoint.suspects) == ("modelopt", [])
    assert checkpoint.entries.keys() == original.keys()
    quantized = [entry for entry in checkpoint.entries.values() if entry.format]
    assert [(entry.format, entry.precision) for entry in quantized] == [(format, precision)] * 14
    for entry in quantized:
        q, codes, scales = entry.read().value, raw[entry.name], raw[f"{entry.name}_scale"]
        assert_same_bytes(q.codes, codes)
        assert error(q.dequantize(), original[entry.name]) < (0.13 if entry.is_fp4 else 0.03)
        block = q.shape[-1] // scales.shape[-1] if q.block else 0
        if block:
            assert_same_bytes(q.linear_scales()[:, :: block // q.block].contiguous(), scales)
        kinds = modelopt.quantization.qtensor
        kind = getattr(kinds, f"{format.upper()}QTensor")
        parts = {"scale": scales, "block_sizes": {-1: block}} if block else {"scale": scales.view(-1, 1)}
        parts["double_scale"] = raw.get(f"{entry.name}_scale_2")
        assert_values(q, kind(q.shape, torch.float32, codes).dequantize(torch.float32, **parts))


@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral", "GptOss", "Llama4Text"])
def test_modelopt_exports_experts(tmp_path, modelopt, family):
    model = moe_model(family)
    original, _ = export_with_modelopt(modelopt, model, "NVFP4_DEFAULT_CFG", tmp_path)
    (experts, _) = open_checkpoint(tmp_path).experts.values()
    assert experts.interleave == (1 if family == "GptOss" else None)
    for name, weight in zip(("gate_up_proj", "down_proj"), experts.read(), strict=False):
        (expected,) = (w for key, w in original.items() if ".0." in key and key.endswith(f"experts.{name}"))
        assert (
            error(weight.value.dequantize(), expected.mT if family in ("GptOss", "Llama4Text") else expected)
            < 0.1
        )


@pytest.mark.parametrize("swizzle", [False, True])
def test_modelopt_single_files_do_not_pass_for_comfyuis(tmp_path, modelopt, swizzle):
    kind = modelopt.quantization.qtensor.NVFP4QTensor
    theirs, scales, g = kind.quantize(torch.randn(128, 64), 16)
    write(tmp_path, {"a.weight": theirs._quantized_data, "a.weight_scale": scales, "a.weight_scale_2": g})
    modelopt.export.unified_export_hf._postprocess_safetensors(
        tmp_path,
        hf_quant_config={"quant_method": "modelopt", "quant_algo": "NVFP4"},
        enable_layerwise_quant_metadata=True,
        enable_swizzle_layout=swizzle,
    )
    with pytest.raises(ValueError, match="ambiguous"):
        load_weights(tmp_path)
    layout = "tiled" if swizzle else "linear"
    q = load_weights(tmp_path, high_nibble_first=False, scale_layout=layout)["a.weight"]
    assert_same_bytes(q.linear_scales(), scales)
    assert_values(q, theirs.dequantize(torch.float32, scale=scales, double_scale=g, block_sizes={-1: 16}))


@pytest.mark.parametrize("preset", ["NVFP4A16", "MXFP4A16", "MXFP8", "FP8_DYNAMIC"])
def test_llmcompressor(tmp_path, preset):
    llmcompressor = pytest.importorskip("llmcompressor")
    source = tmp_path / "source"
    moe_model("Qwen3Moe").bfloat16().save_pretrained(source, max_shard_size="100KB")
    ignore = ["lm_head", "model.embed_tokens", r"re:.*\.gate$"]
    llmcompressor.model_free_ptq(source, tmp_path / "out", preset, ignore=ignore, max_workers=1, device="cpu")
    assert_compressors_agree(tmp_path / "out", 2 * (4 + 8 * 3))


@pytest.mark.parametrize("preset", ["NVFP4", "MXFP4A16"])
def test_compressed_tensors(tmp_path, preset):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, utils

    model = torch.nn.Sequential(torch.nn.Linear(96, 130, dtype=torch.bfloat16)).requires_grad_(False)
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}))
    layer, original = model[0], model[0].weight.clone()
    arguments = layer.quantization_scheme.weights
    blocks, g = original.unflatten(1, (-1, arguments.group_size)), None
    if preset == "NVFP4":
        g = layer.weight_global_scale.copy_(utils.generate_gparam(original.min(), original.max()))
        layer.input_global_scale.fill_(8)
    layer.weight_scale.copy_(utils.calculate_qparams(blocks.amin(-1), blocks.amax(-1), arguments, g)[0])
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(write(tmp_path, model.state_dict(), {}))
    assert_compressors_agree(tmp_path, 1)
    q, input_scale, _ = open_checkpoint(tmp_path).read("0.weight")
    assert error(q.dequantize(), original) < 0.13
    assert input_scale == (1 / 8 if preset == "NVFP4" else None)


@pytest.mark.parametrize("shape", [(256, 128), (130, 72)])
@pytest.mark.parametrize(
    ("layout", "mark"),
    [
        ("TensorCoreNVFP4Layout", "nvfp4"),
        ("TensorCoreMXFP8Layout", "mxfp8"),
        ("TensorCoreFP8Layout", "float8_e4m3fn"),
    ],
)
def test_comfy_kitchen(tmp_path, shape, layout, mark):
    kitchen = pytest.importorskip("comfy_kitchen.tensor")
    theirs = kitchen.QuantizedTensor.from_float(torch.randn(shape), layout)
    raw = theirs.state_dict("a.weight")
    write(tmp_path, raw, metadata={"_quantization_metadata": json.dumps({"layers": {"a": {"format": mark}}})})
    q = load_weights(tmp_path)["a.weight"]
    codes = raw["a.weight"]
    assert_same_bytes(q.codes, codes << 4 | codes >> 4 if mark == "nvfp4" else codes)
    if q.block:
        assert_same_bytes(q.scales, raw["a.weight_scale"])
    values = q.dequantize()
    torch.testing.assert_close(values[: shape[0], : shape[1]], theirs.dequantize(), rtol=1e-6, atol=0)
    assert not values[shape[0] :].any()
    assert not values[:, shape[1] :].any()


@pytest.mark.parametrize("shape", [(256, 128), (130, 96), (3, 256, 96)])
@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_torchao(tmp_path, shape, swizzled, format):
    support = pytest.importorskip("torchao.prototype.safetensors.safetensors_support")
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    def quantized(weight):
        if format == "nvfp4":
            g = torch.tensor(0.002)
            return nvfp4_tensor.NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=g, is_swizzled_scales=swizzled)
        element = torch.float4_e2m1fn_x2 if format == "mxfp4" else E4M3
        return mx_tensor.MXTensor.to_mx(weight, element, is_swizzled_scales=swizzled)

    weight = torch.randn(shape)
    theirs = quantized(weight)
    tensors, metadata = support.flatten_tensor_state_dict({"a.weight": theirs, "a.bias": torch.ones(3)})
    save_file(tensors, tmp_path / "model.safetensors", metadata)
    weights = load_weights(tmp_path)
    q = weights["a.weight"]
    assert (weights.keys(), q.format, q.shape) == ({"a.weight", "a.bias"}, format, shape)
    assert_same_bytes(q.codes, theirs.qdata)
    assert_same_bytes(q.scales if swizzled else q.linear_scales(), theirs.scale)
    expected = [quantized(matrix).dequantize(torch.float32) for matrix in weight.view(-1, *shape[-2:])]
    assert_values(q, torch.stack(expected).view(shape))


def test_gguf(tmp_path):
    gguf = pytest.importorskip("gguf")
    types, values = gguf.GGMLQuantizationType, torch.randn(2, 5, 96).numpy()
    nv = random_fp4(5, 128)
    nv.scales[0, 0] = 0x7F
    # The package expands NVFP4, but does not quantize to it.
    tensors = {
        "mx": (gguf.quantize(values, types.MXFP4), types.MXFP4),
        "nv": (gguf_blocks(nv).numpy(), types.NVFP4),
        "q8": (gguf.quantize(values, types.Q8_0), types.Q8_0),
        "half": (gguf.quantize(values, types.BF16), types.BF16),
    }
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_token_list(["a", "bc"])
    writer.add_token_scores([0.5, 1.0])
    writer.add_custom_alignment(64)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.warns(UserWarning, match="'q8' is expanded to bf16"):
        weights = load_weights(tmp_path / "m.gguf")
    theirs = {name: torch.from_numpy(gguf.dequantize(*stored)) for name, stored in tensors.items()}
    for name in ("mx", "nv"):
        assert_values(weights[name], theirs[name], rtol=0)
    assert torch.equal(weights["nv"].codes, nv.codes)
    assert torch.equal(weights["mx"].linear_scales(), torch.from_numpy(tensors["mx"][0][..., ::17]))
    for name in ("q8", "half"):
        assert torch.equal(weights[name], theirs[name].bfloat16())


def test_gpt_oss_as_transformers_expands_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    weight = random_fp4(2, 6, 96, format="mxfp4")
    blocks = weight.codes.unflatten(-1, (-1, 16))
    weights = load_weights(write(tmp_path, {"down_proj_blocks": blocks, "down_proj_scales": weight.scales}))
    assert_values(weights["down_proj"], convert_moe_packed_tensors(blocks, weight.scales).mT, rtol=0)


def test_deepseek_as_transformers_expands_it(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    weight = random_fp4(6, 96, format="mxfp4")
    layers = {
        "w1": (weight.codes.view(torch.int8), weight.scales.view(E8M0)),
        "wq": (torch.randn(256, 384).to(E4M3), torch.arange(120, 126).byte().view(2, 3).view(E8M0)),
    }
    tensors = {
        f"{n}.{part}": t
        for n, both in layers.items()
        for part, t in zip(("weight", "scale"), both, strict=True)
    }
    weights = load_weights(write(tmp_path, tensors))
    for name, (codes, scales) in layers.items():
        assert_values(weights[f"{name}.weight"], Fp8Dequantize(None)._dequantize_one(codes, scales), rtol=0)
