"""`from_pretrained` with mixtures of experts, stored one by one or stacked."""

import pytest
import torch

import checkpoint_files as files
import fourge
import tiny_models
from pretrained_files import Saved, fp4_of, quantized
from tiny_models import transformers
from tiny_moe_models import moe_model
from twins import exact_bound, relative_error

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FIRST = "model.layers.0.block_sparse_moe.experts"


@pytest.fixture(autouse=True)
def _without_gradients():
    torch.manual_seed(0)  # a near tie in a router would send the twin's token elsewhere
    with torch.no_grad():
        yield


def assert_loads(saved, folder, device):
    model, twin = fourge.from_pretrained(folder, device=device, precision="w4a16"), saved.twin(device)
    ids = torch.arange(16, device=device).view(2, 8)
    assert sum(isinstance(part, fourge.nn.Experts) for part in model.modules()) == 2
    assert relative_error(model(ids).logits, twin(ids).logits) < 4 * exact_bound(device)
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Mixtral", EXPERTS),  # transformers renames its block and its projections
        ("Qwen2Moe", {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 48}),
    ],
)
def test_experts_stored_one_by_one(device, tmp_path, family, options):
    saved = Saved(tiny_models.llama(family, **options), tmp_path)
    assert any(".experts.3." in name for name in saved.state)
    model = assert_loads(saved, saved.write(shards=2), device)
    assert model.generate(torch.tensor([[1, 2]], device=device), max_new_tokens=2).shape == (1, 4)


def test_each_expert_keeps_its_own_global_scale(tmp_path):
    saved = Saved(tiny_models.llama("Mixtral", **EXPERTS), tmp_path)
    stored = quantized(saved.state, dialect=files.compressed)
    for expert, divisor in enumerate((4, 2)):
        stored |= files.compressed(f"{FIRST}.{expert}.w2", files.ones(64, 160, g=1 / divisor))
    model = fourge.from_pretrained(saved.write(stored, files.compressed_config()))
    weights = model.model.layers[0].mlp.experts.down.qweight.dequantize()
    assert [matrix.unique().tolist() for matrix in weights[:2]] == [[0.25], [0.5]]


def stacks_of(saved):
    return [name for name, tensor in saved.state.items() if tensor.dim() == 3]


def test_gpt_oss_keeps_its_interleaved_stacks_and_biases(device, tmp_path):
    saved = Saved(tiny_models.llama("GptOss", head_dim=16, **EXPERTS), tmp_path)
    stored = dict(saved.state)
    for name in stacks_of(saved):
        weight = fp4_of(stored.pop(name).mT, "mxfp4")
        stored |= {f"{name}_blocks": weight.codes.unflatten(-1, (-1, 16)), f"{name}_scales": weight.scales}
        saved.state[name] = weight.values.float().mT.contiguous()
    assert_loads(saved, saved.write(stored, {"quantization_config": {"quant_method": "mxfp4"}}), device)


@pytest.mark.parametrize("stacked", [True, False])
def test_llama4_stacked_and_transposed_or_one_by_one(tmp_path, stacked):
    config = tiny_models.llama().config.to_diff_dict()
    sizes = {
        key: value for key, value in config.items() if key.endswith(("_size", "_layers", "_heads", "_id"))
    }
    config = transformers.Llama4TextConfig(
        **sizes, head_dim=16, intermediate_size_mlp=32, num_local_experts=4
    )
    saved = Saved(transformers.Llama4ForCausalLM(config), tmp_path)
    stored = dict(saved.state)
    for name in stacks_of(saved):
        weight = fp4_of(stored.pop(name).mT)
        saved.state[name] = weight.values.float().mT.contiguous()
        container, _, projection = name.rpartition(".")
        if stacked:
            stored |= {name: weight.codes.mT, f"{name}_weight_scale": weight.typed_scales.mT}
            stored[f"{name}_weight_scale_2"] = torch.tensor(weight.g)
            continue
        parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
        for expert in range(4):
            pieces = (part[expert].chunk(len(parts)) for part in (weight.elements, weight.scales))
            for part, elements, scales in zip(parts, *pieces, strict=True):
                stored |= files.modelopt(
                    f"{container}.{expert}.{part}", files.Fp4(elements, scales, weight.g)
                )
    assert_loads(saved, saved.write(stored), "cpu")


@pytest.mark.parametrize(
    ("config", "extra", "message"),
    [
        ({"num_local_experts": 4, "intermediate_size": 96}, {}, r"experts of \[4, 320, 64\]"),
        ({"hidden_act": "sigmoid"}, {}, "cannot run.*activation"),
        ({}, {"pre_quant_scale": torch.full((160,), 2.0)}, "pre_quant_scale"),
    ],
)
def test_experts_that_would_compute_something_else_are_refused(tmp_path, config, extra, message):
    saved = Saved(tiny_models.llama("Mixtral", **EXPERTS), tmp_path)
    saved.config |= config
    stored = quantized(saved.state) | {f"{FIRST}.{e}.w2.{k}": v for k, v in extra.items() for e in range(4)}
    with pytest.raises(ValueError, match=f"model.safetensors.*{message}"):
        fourge.from_pretrained(saved.write(stored))


@pytest.mark.parametrize("family", ["DeepseekV3", "DeepseekV4", "Gemma4Text", "NemotronH", "Qwen3Next"])
def test_other_families_load_as_they_were_saved(tmp_path, family):
    model, ids = moe_model(family), torch.arange(16).view(2, 8)
    fourge.convert(model, precision="w4a16")
    fourge.save_pretrained(model, tmp_path)
    loaded = fourge.from_pretrained(tmp_path, device="cpu")
    assert [type(part) for part in loaded.modules()] == [type(part) for part in model.modules()]
    assert relative_error(*(one(ids, use_cache=False).logits for one in (loaded, model))) < exact_bound("cpu")
