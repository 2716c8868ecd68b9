"""`save_pretrained` writes what we and compressed-tensors read back, whole or not at all."""

import copy
import itertools
import json
import os
from unittest import mock

import pytest
import torch
from torch import nn

import fourge
import tiny_models
from checkpoint_readers import assert_compressors_agree, stored_tensors
from fourge.checkpoints import open_checkpoint, writer
from fourge.nn import Embedding, Linear
from tiny_models import transformers
from tiny_moe_models import moe_model

TOKENS = torch.arange(3, 27).view(2, 12)


def assert_same_logits(first, second):
    with torch.no_grad():
        logits = [model(TOKENS.to(model.device)).logits.float() for model in (first, second)]
    # A GPU may choose another kernel once gpt-oss's gate and up are halves.
    assert (logits[0] - logits[1]).norm() <= (5e-3 if logits[0].is_cuda else 0) * logits[0].norm()


def converted(model, **options):
    fourge.convert(model, precision="w4a16", **options)
    return model


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8"])
def test_a_converted_model_comes_back(tmp_path, device, format):
    model = converted(tiny_models.llama(attention_bias=True, tie_word_embeddings=True), format=format).to(
        device
    )
    model.generation_config.max_new_tokens = 7
    fourge.save_pretrained(model, tmp_path, max_shard_bytes=20_000)
    assert "lm_head.weight" not in stored_tensors(tmp_path)
    assert len(open_checkpoint(tmp_path).files) > 2
    loaded = fourge.from_pretrained(tmp_path, device=device)
    assert_same_logits(model, loaded)
    assert loaded.generation_config.max_new_tokens == 7
    assert_compressors_agree(tmp_path, 14)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_transformers_loads_our_files(tmp_path, format):
    pytest.importorskip("compressed_tensors")
    model = converted(tiny_models.llama().bfloat16(), format=format, skip=["lm_head", "1.mlp"])
    fourge.save_pretrained(model, tmp_path)
    theirs, found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(found.values())
    with torch.no_grad():
        ours, theirs = model(TOKENS).logits.float(), theirs(TOKENS).logits.float()
    assert (ours - theirs).norm() < 0.02 * ours.norm()  # bf16's rounding


@pytest.mark.parametrize(
    ("family", "projections"),
    [
        ("Qwen3Moe", "mlp.experts.7.{gate_proj,up_proj,down_proj}"),
        ("Mixtral", "block_sparse_moe.experts.7.{w1,w3,w2}"),
        ("GptOss", "mlp.experts.7.{gate_proj,up_proj,down_proj}"),
        ("Llama4Text", "feed_forward.experts.7.{gate_proj,up_proj,down_proj}"),
    ],
)
def test_experts_are_saved_one_by_one(tmp_path, device, family, projections):
    model = converted(moe_model(family)).to(device)
    fourge.save_pretrained(model, tmp_path / "converted")
    stored = stored_tensors(tmp_path / "converted")
    container, _, names = projections[:-1].partition("{")
    gate, up, down = (
        stored[f"model.layers.1.{container}{name}.weight_global_scale"] for name in names.split(",")
    )
    assert gate == up != down
    q, k, v = (stored[f"model.layers.0.self_attn.{name}_proj.weight_global_scale"] for name in "qkv")
    assert q == k == v
    loaded = fourge.from_pretrained(tmp_path / "converted", device=device)
    assert_same_logits(model, loaded)
    fourge.save_pretrained(loaded, tmp_path / "loaded")
    again = stored_tensors(tmp_path / "loaded")
    assert again.keys() == stored.keys()
    assert all(torch.equal(again[name], tensor) for name, tensor in stored.items())
    assert_compressors_agree(tmp_path / "loaded", 2 * (4 + 3 * 8 + 3 * (family == "Llama4Text")))


def test_a_quantized_embedding_stays_tied_to_its_head(tmp_path):
    model = converted(tiny_models.llama(tie_word_embeddings=True))
    model.lm_head = Linear.from_float(model.lm_head.weight)
    model.model.embed_tokens = Embedding(model.lm_head.qweight)
    fourge.save_pretrained(torch.compile(model), tmp_path)
    assert "lm_head.weight_packed" not in stored_tensors(tmp_path)
    assert_same_logits(model, fourge.from_pretrained(tmp_path, device="cpu"))
    assert_compressors_agree(tmp_path, 15)


def test_mixed_formats_and_input_scales(tmp_path):
    weight = torch.randn(8, 64)
    layers = {
        "q_proj": Linear(fourge.quantize(weight, global_scale=2**-10), input_scale=0.25),
        "k_proj": Linear(fourge.quantize(weight, global_scale=2**-9), input_scale=0.25),
        "plain": nn.Linear(4, 4),
        "rows": Linear(fourge.quantize(weight, "fp8", per_row=True), precision="w4a8"),
        "mx": Linear(fourge.quantize(weight, "mxfp4")),
        "zero": Linear(fourge.QTensor.from_parts(torch.ones(8, 32).byte(), torch.ones(8, 4).byte(), 0.0)),
    }
    with pytest.warns(UserWarning, match="'q_proj' and 1 more .* vLLM"):
        fourge.save_pretrained(nn.ModuleDict(layers), tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    recipe = checkpoint.config["quantization_config"]
    assert (recipe["format"], recipe["ignore"]) == ("mixed-precision", ["plain"])
    for name, activations in {
        "q_proj": "nvfp4",
        "k_proj": "nvfp4",
        "rows": "fp8",
        "mx": None,
        "zero": None,
    }.items():
        value, input_scale, _ = checkpoint.read(f"{name}.weight")
        assert torch.equal(value.dequantize(), layers[name].qweight.dequantize())
        assert (input_scale, checkpoint.entries[f"{name}.weight"].activations) == (
            layers[name].input_scale,
            activations,
        )
    assert_compressors_agree(tmp_path, 5)


def test_global_scales_survive_their_reciprocals(tmp_path):
    scales = torch.linspace(1e-3, 2e-3, 40)
    assert not torch.equal(scales.reciprocal().reciprocal(), scales)
    model = nn.Sequential(*(Linear(fourge.quantize(torch.ones(1, 16), "nvfp4", scale)) for scale in scales))
    fourge.save_pretrained(model, tmp_path, max_shard_bytes=100)
    weights = fourge.load_weights(tmp_path)
    assert torch.equal(torch.stack([weights[f"{n}.weight"].global_scale for n in range(40)]), scales)


WEIGHT = torch.arange(128.0).view(2, 64)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: Linear(fourge.quantize(WEIGHT), smooth=torch.ones(64)), "'0'.*smoothing"),
        (lambda: Linear(fourge.quantize(WEIGHT, per_row=True)), "'0'.*for each row"),
        (lambda: Linear(fourge.quantize(WEIGHT, "mxfp4", 2.0)), "'0'.*global scale in mxfp4"),
        (lambda: Linear(fourge.quantize(WEIGHT, "mxfp4", block=16)), "'0'.*blocks of 16"),
        (lambda: Linear(fourge.quantize(WEIGHT)).to("meta"), "'0'.*meta device"),
        (
            lambda: nn.ModuleDict({"base_layer": Linear.from_float(WEIGHT), "lora_A": nn.Linear(64, 1)}),
            "'0' with its adapter",
        ),
        (lambda: nn.Linear(4, 4), "without quantized layers"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(tmp_path, layer, message):
    with pytest.raises(ValueError, match=message):
        fourge.save_pretrained(nn.Sequential(layer()), tmp_path / "out")
    assert not os.listdir(tmp_path)


def test_a_frameworks_own_saving_is_refused(tmp_path):
    model = converted(tiny_models.llama())
    for part in (model, model.model, copy.deepcopy(model)):
        with pytest.raises(ValueError, match=r"fourge\.save_pretrained"):
            part.save_pretrained(tmp_path)
    assert not os.listdir(tmp_path)
    plain = tiny_models.llama()
    fourge.convert(plain, skip="*")
    plain.save_pretrained(tmp_path)


def layers(count):
    return nn.Sequential(*(Linear.from_float(torch.randn(8, 64)) for _ in range(count)))


@pytest.mark.parametrize("existing", [False, True])
@pytest.mark.parametrize(("owner", "step"), [(writer, "save_file"), (os, "rename"), (os, "fsync")])
def test_an_interrupted_save_changes_nothing(tmp_path, existing, owner, step):
    folder, real = tmp_path / "out", getattr(owner, step)
    if existing:
        fourge.save_pretrained(layers(3), folder, max_shard_bytes=1)
        (folder / "tokenizer.json").write_text("{}")
    before, model = contents(tmp_path), layers(2)
    for fatal in itertools.count():
        calls = itertools.count()

        def interrupted(*arguments, calls=calls, fatal=fatal):
            if next(calls) == fatal:
                raise KeyboardInterrupt
            return real(*arguments)

        try:
            with mock.patch.object(owner, step, interrupted):
                fourge.save_pretrained(model, folder, max_shard_bytes=1)
        except KeyboardInterrupt:
            assert contents(tmp_path) == before
        else:
            break
    assert fatal >= 2
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    expected = ["config.json", *shards, "model.safetensors.index.json", *["tokenizer.json"] * existing]
    assert sorted(os.listdir(folder)) == expected
    assert len({os.stat(folder / name).st_mode for name in expected}) == 1


def test_a_model_can_replace_the_files_that_it_came_from(tmp_path, monkeypatch):
    tiny_models.llama().save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {}}))
    model = converted(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    monkeypatch.chdir(tmp_path)
    fourge.save_pretrained(model, ".")
    assert sorted(os.listdir()) == ["config.json", "generation_config.json", "model.safetensors"]
    assert_same_logits(model, fourge.from_pretrained(".", device="cpu"))
