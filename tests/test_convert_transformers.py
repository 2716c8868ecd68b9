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
