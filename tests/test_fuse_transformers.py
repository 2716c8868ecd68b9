import pytest
import torch

import tiny_models
from fused_calls import convert_both_ways, norms_and_products
from twins import exact_bound, relative_error

BEFORE_MLP = "post_attention_layernorm"


@pytest.mark.parametrize(
    ("family", "norm"),
    [
        ("Llama", BEFORE_MLP),
        ("Qwen3", BEFORE_MLP),
        ("Phi3", BEFORE_MLP),  # gate and up are one layer
        ("GPT2", "ln_2"),
        ("Gemma", None),  # multiplies by 1 + weight
        ("Olmo2", None),  # norms the MLP's result
        ("Cohere", None),  # attention reads the same norm
    ],
)
@torch.no_grad()
def test_fused_model_agrees_with_its_unfused_twin(device, family, norm):
    model = tiny_models.gpt2() if family == "GPT2" else tiny_models.llama(family, pad_token_id=None)
    report, twin = convert_both_ways(model.to(device))
    assert [name and name.rpartition(".")[2] for name in report.fused.values()] == [norm] * 2
    tokens = torch.randint(tiny_models.VOCABULARY, (2, 20), device=device)
    assert norms_and_products(model, tokens)[0] == (2 if norm else 0)
    assert relative_error(model(tokens).logits, twin(tokens).logits) < 4 * exact_bound(device)


@torch.no_grad()
def test_hidden_states_are_still_recorded(device):
    model = tiny_models.llama().to(device)
    _, twin = convert_both_ways(model)
    tokens = torch.randint(tiny_models.VOCABULARY, (2, 9), device=device)
    states, expected = (
        torch.stack(one(tokens, output_hidden_states=True).hidden_states) for one in (model, twin)
    )
    assert relative_error(states, expected) < 4 * exact_bound(device)
