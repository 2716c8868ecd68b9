import copy

import pytest
import torch

import fourge
import tiny_models
from twins import convert_with_twin, exact_bound, relative_error


def tokens(device):
    return torch.randint(tiny_models.VOCABULARY, (2, 9), device=device)


@pytest.mark.parametrize(
    ("make", "layers", "skipped"),
    [
        (tiny_models.llama, 14, ["lm_head"]),
        (tiny_models.gpt2, 8, ["lm_head"]),
        (tiny_models.falcon, 8, ["lm_head"]),
        (tiny_models.t5_encoder, 12, []),
    ],
)
@torch.no_grad()
def test_matches_the_dequantized_model(device, monkeypatch, make, layers, skipped):
    model = make().to(device)
    report, twin = convert_with_twin(model)
    assert (len(report.converted), list(report.skipped)) == (layers, skipped)
    monkeypatch.delattr(fourge.QTensor, "dequantize")  # T5 reads a weight's type, which must not expand it
    x = tokens(device)
    assert relative_error(model(x)[0], twin(x)[0]) < 4 * exact_bound(device)


def test_gpt2_head_stays_tied_even_if_not_skipped():
    report = fourge.convert(tiny_models.gpt2(), skip=())
    assert report.skipped == {"lm_head": "its weight is tied to transformer.wte.weight"}


@pytest.mark.parametrize("make", [tiny_models.llama, tiny_models.gpt2])
@torch.no_grad()
def test_survives_copying_casting_and_saving(device, tmp_path, make):
    safetensors = pytest.importorskip("safetensors.torch")
    model, other = make(), make()
    fourge.convert(model)
    fourge.convert(other)
    safetensors.save_model(model, tmp_path / "model.safetensors")
    safetensors.load_model(other, tmp_path / "model.safetensors")
    x = tokens(device)
    logits = copy.deepcopy(other).half().to(device)(x).logits
    assert logits.dtype == torch.float16
    assert torch.equal(logits, model.to(device, torch.float16)(x).logits)


@torch.no_grad()
def test_compiles_as_one_graph(device):
    model = tiny_models.llama().to(device)
    fourge.convert(model, precision="w4a16")
    x = tokens(device)
    logits = torch.compile(model, fullgraph=True, backend="aot_eager")(x, use_cache=False).logits
    assert relative_error(logits, model(x).logits) < exact_bound(device)


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
@torch.no_grad()
def test_8_bit_weights_meet_unrounded_activations(format):
    model = tiny_models.llama()
    report, twin = convert_with_twin(model, format, precision="w4a8")
    assert list(report.fusion.fused.values()) == [
        f"model.layers.{i}.post_attention_layernorm" for i in (0, 1)
    ]
    x = tokens("cpu")
    assert relative_error(model(x).logits, twin(x).logits) < exact_bound("cpu")


@torch.no_grad()
def test_a_functional_call_never_ignores_its_weights():
    model, other = tiny_models.llama(), tiny_models.llama()
    fourge.convert(model)
    fourge.convert(other, fuse=False)
    x = tokens("cpu")
    before = model(x).logits
    with pytest.raises(RuntimeError, match="unfuse"):
        torch.func.functional_call(model, other.state_dict(), (x,))
    assert torch.equal(model(x).logits, before)
    fourge.conversion.unfuse(model)
    assert torch.equal(torch.func.functional_call(model, other.state_dict(), (x,)).logits, other(x).logits)


def test_layers_that_engines_join_share_one_global_scale(device):
    model = tiny_models.llama().to(device)
    layer = model.model.layers[0]
    layer.self_attn.k_proj.weight.data[3, 5] = -4
    groups = [
        {name: getattr(parent, name).weight.detach() for name in names}
        for parent, names in (
            (layer.self_attn, ("q_proj", "k_proj")),
            (layer.self_attn, ("o_proj",)),
            (layer.mlp, ("gate_proj", "up_proj")),
        )
    ]
    layer.self_attn.v_proj.weight.data[0, 0] = 100
    fourge.convert(model, skip="v_proj")
    state = layer.state_dict()
    for parent, weights in zip(("self_attn", "self_attn", "mlp"), groups, strict=True):
        expected = fourge.quantize(torch.cat(list(weights.values()))).global_scale
        assert all(torch.equal(state[f"{parent}.{name}.global_scale"], expected) for name in weights)
