"""PEFT's and diffusers' LoRA adapters over quantized layers, also fused and joined ones."""

import copy
import pickle

import pytest
import torch
from torch import nn

import checkpoint_files as files
import fourge
import tiny_models
from fused_calls import norms_and_products
from pretrained_files import Saved, quantized
from tiny_moe_models import moe_model
from twins import exact_bound, relative_error

peft = pytest.importorskip("peft")


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def lora(targets, **options):
    return peft.LoraConfig(r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False, **options)


def test_an_adapter_too_small_for_four_bits_still_counts(device):
    weight = files.ones()
    layer = fourge.nn.Linear(fourge.QTensor.from_parts(weight.codes, weight.scales), torch.zeros(64))
    model = nn.Sequential(layer).to(device)
    peft.inject_adapter_in_model(peft.LoraConfig(r=1, lora_alpha=1, target_modules=["0"]), model)
    model[0].lora_A["default"].weight.fill_(1 / 64)
    model[0].lora_B["default"].weight.fill_(1)
    assert model(torch.ones(1, 64, device=device)).tolist() == [[65] * 64]


@pytest.fixture
def models(device, tmp_path):
    """A quantized model, its plain twin, and the folders of two adapters."""
    saved = Saved(tiny_models.llama("Qwen2"), tmp_path)
    model, twin = fourge.from_pretrained(saved.write(), device=device), saved.twin(device)
    for name, targets in (("some", ["v_proj", "up_proj"]), ("all", "all-linear")):
        peft.get_peft_model(copy.deepcopy(twin), lora(targets)).save_pretrained(tmp_path / name)
    return model, twin, tmp_path / "some", tmp_path / "all"


def logits(model):
    return model(torch.arange(20, device=model.device)[None]).logits


def assert_both_change(pair, change):
    before = logits(pair[0])
    for one in pair:
        change(one)
    result, expected = map(logits, pair)
    assert relative_error(result, before) > 0.02
    assert relative_error(result, expected) < 4 * exact_bound(result.device)


def test_peft_loads_switches_scales_and_unloads(models):
    model, twin, first, second = models
    base = logits(model)
    pair = [peft.PeftModel.from_pretrained(one, first) for one in (model, twin)]
    assert relative_error(*map(logits, pair)) < 4 * exact_bound(base.device)
    assert_both_change(pair, lambda one: (one.load_adapter(second, "second"), one.set_adapter("second")))
    layers = [[part for part in one.modules() if hasattr(part, "set_scale")] for one in pair]
    assert_both_change(pair, lambda one: [part.set_scale("second", 0.25) for part in layers[one is pair[1]]])
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert relative_error(logits(compiled), logits(model)) < exact_bound(base.device)
    assert torch.equal(logits(pair[0].unload()), base)
    assert norms_and_products(model, torch.ones(1, 2, dtype=torch.long, device=base.device)) == (2, 8)


def test_transformers_loads_and_disables_adapters(models):
    model, twin, _, adapter = models
    assert_both_change((model, twin), lambda one: one.load_adapter(str(adapter)))
    assert_both_change((model, twin), lambda one: one.disable_adapters())


@pytest.mark.filterwarnings("ignore:.*keep their own global scales")
def test_an_adapter_beside_the_weights_loads_and_can_be_deleted_for_saving(models, tmp_path):
    model, _, _, adapter = models
    base = logits(model)
    fourge.save_pretrained(model, adapter)
    both = fourge.from_pretrained(adapter, device=model.device)
    model.load_adapter(str(adapter))
    assert torch.equal(logits(both), logits(model))
    with pytest.raises(ValueError, match="with its adapter"):
        fourge.save_pretrained(both, tmp_path / "again")
    both.delete_adapter("default")
    fourge.save_pretrained(both, tmp_path / "again")
    assert torch.equal(logits(fourge.from_pretrained(tmp_path / "again", device=model.device)), base)


def test_an_adapter_for_experts_is_refused(tmp_path):
    model = moe_model("Qwen3Moe")
    config = lora(["q_proj"], target_parameters=["mlp.experts.gate_up_proj"])
    peft.get_peft_model(copy.deepcopy(model), config).save_pretrained(tmp_path)
    fourge.convert(model)
    with pytest.raises(ValueError, match="experts take no LoRA"), pytest.warns(RuntimeWarning):
        peft.PeftModel.from_pretrained(model, tmp_path)


@pytest.mark.filterwarnings("ignore:target_parameters", "ignore:Adapter default was", "ignore:Already found")
@pytest.mark.parametrize("has_another", [False, True])
def test_transformers_refuses_an_adapter_for_experts_and_keeps_none_of_it(tmp_path, has_another):
    model = moe_model("Qwen3Moe")
    for name, parameters in (("attention", None), ("experts", ["mlp.experts.down_proj"])):
        config = lora(["q_proj"], target_parameters=parameters)
        peft.get_peft_model(copy.deepcopy(model), config).save_pretrained(tmp_path / name)
    fourge.convert(model, precision="w4a16")
    model = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    if has_another:
        model.load_adapter(str(tmp_path / "attention"), "first")
    before = logits(model)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts.*experts take no LoRA"):
        model.load_adapter(str(tmp_path / "experts"))
    assert relative_error(logits(model), before) < exact_bound(before.device)
    model.load_adapter(str(tmp_path / "attention"))


def test_all_linear_means_the_models_own_layers():
    model = tiny_models.llama()
    fourge.convert(model)
    assert len(peft.get_peft_model(model, lora("all-linear")).targeted_module_names) == 14


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
@pytest.mark.parametrize("safe", [False, True])
def test_merging_is_refused_and_the_adapter_stays(options, safe):
    model = tiny_models.llama()
    fourge.convert(model)
    model = peft.get_peft_model(model, lora(["q_proj", "down_proj"], **options))
    before = logits(model)
    with pytest.raises(RuntimeError, match="cannot be merged"):
        model.merge_and_unload(safe_merge=safe)
    assert torch.equal(logits(model), before)


def test_a_diffusers_pipeline_loads_switches_scales_and_unloads(device, tmp_path):
    pytest.importorskip("diffusers")
    from test_from_pretrained_diffusers import IN_BLOCKS, flux, flux_pipeline, latents

    saved = Saved(flux()[0], tmp_path)
    model = fourge.from_pretrained(saved.write(quantized(saved.state, IN_BLOCKS)), device=device)
    pair = [flux_pipeline(one)[0] for one in (model, saved.twin(device))]
    base = latents(pair[0])
    for name, targets in (("one", ["to_k", "add_q_proj", "net.0.proj"]), ("two", ["to_k", "net.2"])):
        donor = saved.twin()
        donor.add_adapter(lora(targets))
        state = {
            f"transformer.{key}": 3 * value for key, value in peft.get_peft_model_state_dict(donor).items()
        }
        for pipeline in pair:
            pipeline.load_lora_weights(dict(state), adapter_name=name)
    for names, weights in ((["one"], [1.0]), (["one", "two"], [0.5, 2.0])):
        for pipeline in pair:
            pipeline.set_adapters(names, weights)
        result, expected = (latents(one, joint_attention_kwargs={"scale": 0.7}) for one in pair)
        assert relative_error(result, expected) < 4 * exact_bound(device) < relative_error(result, base)
    with pytest.raises(RuntimeError, match="cannot be merged"):
        pair[0].fuse_lora()
    pair[0].unload_lora_weights()
    assert torch.equal(latents(pair[0]), base)
