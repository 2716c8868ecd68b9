import copy

import pytest
import torch

from fourge.conversion import unfuse
from fused_calls import convert_both_ways, norms_and_products
from twins import exact_bound, relative_error

diffusers = pytest.importorskip("diffusers")

SIZES = {"in_channels": 16, "attention_head_dim": 32, "num_attention_heads": 2, "joint_attention_dim": 32}


def flux():
    model = diffusers.FluxTransformer2DModel(
        num_layers=2, num_single_layers=1, pooled_projection_dim=32, axes_dims_rope=(8, 12, 12), **SIZES
    )
    positions = {"img_ids": torch.rand(36, 3), "txt_ids": torch.zeros(7, 3)}
    return model, {"pooled_projections": torch.randn(2, 32), **positions}


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        num_layers=2, out_channels=4, axes_dims_rope=(8, 12, 12), **SIZES
    )
    return model, {"img_shapes": [[(1, 6, 6)]] * 2, "encoder_hidden_states_mask": torch.ones(2, 7).bool()}


def with_inputs(make, device):
    model, inputs = make()
    inputs |= {
        "hidden_states": torch.randn(2, 36, 16),
        "encoder_hidden_states": torch.randn(2, 7, 32),
        "timestep": torch.rand(2),
    }
    inputs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}
    return model.to(device).eval(), inputs


@pytest.mark.parametrize(
    ("make", "mlps"),
    [
        (flux, {"ff": "norm2", "ff_context": "norm2_context"}),
        (qwen_image, {"img_mlp": None, "txt_mlp": None}),
    ],
)
@pytest.mark.parametrize("precision", ["w4a16", "w4a8"])
@torch.no_grad()
def test_fused_transformer_agrees_with_its_unfused_twin(device, make, mlps, precision):
    model, inputs = with_inputs(make, device)
    report, twin = convert_both_ways(model, precision)
    for block in ("transformer_blocks.0.", "transformer_blocks.1."):
        assert all(report.fused[block + mlp] == (norm and block + norm) for mlp, norm in mlps.items())
    assert norms_and_products(model, **inputs)[0] == 2 * sum(map(bool, mlps.values()))
    bound = 0.04 if precision == "w4a8" else 4 * exact_bound(device)
    assert relative_error(model(**inputs).sample, twin(**inputs).sample) < bound


@pytest.mark.parametrize("activation", ["gelu", "gelu-approximate", "geglu", "swiglu", "linear-silu"])
@torch.no_grad()
def test_each_kind_of_feed_forward_is_fused(device, activation):
    from diffusers.models.attention import FeedForward

    model, x = FeedForward(64, activation_fn=activation).to(device), torch.randn(3, 64, device=device)
    report, twin = convert_both_ways(model)
    assert report.fused == {"": None}
    assert relative_error(model(x), twin(x)) < 2 * exact_bound(device)


def negate(module, args, result):
    return -result


@pytest.mark.parametrize("hooked", [None, "proj_mlp", "act_mlp"])
@torch.no_grad()
def test_the_single_blocks_mlp_writes_beside_its_attention(device, hooked):
    model, inputs = with_inputs(flux, device)
    report, twin = convert_both_ways(model)
    assert "single_transformer_blocks.0.proj_mlp" in report.fused
    for each in (model, twin) if hooked else ():
        each.single_transformer_blocks[0].get_submodule(hooked).register_forward_hook(negate)
    expected = twin(**inputs).sample
    assert relative_error(copy.deepcopy(model)(**inputs).sample, expected) < 4 * exact_bound(device)
    unfuse(model)
    assert [type(part) for part in model.modules()] == [type(part) for part in twin.modules()]
    assert torch.equal(model(**inputs).sample, expected)


@torch.no_grad()
def test_flux_compiles_as_one_graph(device):
    model, inputs = with_inputs(flux, device)
    convert_both_ways(model)
    result = torch.compile(model, fullgraph=True, backend="eager")(**inputs).sample
    assert relative_error(result, model(**inputs).sample) < exact_bound(device)
