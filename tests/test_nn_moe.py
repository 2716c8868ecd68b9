import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fourge
from fourge.nn import Experts, Linear, MoE
from twins import exact_bound, relative_error

E, H, INNER, SHARED = 8, 64, 32, 96


def experts_of(gated=True, **options):
    gate_up, down = torch.randn(E, INNER * (1 + gated), H) / 4, torch.randn(E, H, INNER) / 6
    return Experts.from_float(gate_up, down, gated=gated, **options)


def shared_of(gated=True):
    gate_up = Linear.from_float(torch.randn(SHARED * (1 + gated), H) / 4, torch.randn(SHARED * (1 + gated)))
    return gate_up, Linear.from_float(torch.randn(H, SHARED) / 20)


def full_block(**options):
    """With every kind of tensor that a block can hold."""
    biases = {"gate_up_bias": torch.randn(E, 2 * INNER), "down_bias": torch.randn(E, H)}
    scales = {"gate_up_input_scale": 0.002, "down_input_scale": torch.full((E,), 0.01)}
    return MoE(
        nn.Linear(H, E), experts_of(**biases, **scales, **options), 2, shared=shared_of(),
        shared_gate=nn.Linear(H, 1), selection_bias=torch.randn(E) / 9, scoring="sigmoid",
    ).requires_grad_(False)  # fmt: skip


def swiglu(z):
    gate, up = z.chunk(2, dim=-1)
    return F.silu(gate) * up


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("shared", [None, "plain", "gated"])
@torch.no_grad()
def test_computes_the_block(device, gated, shared):
    activate = swiglu if gated else lambda z: F.relu(z) ** 2
    block = MoE(
        nn.Linear(H, E), experts_of(gated, activation="silu" if gated else "relu2"), 3,
        shared=shared and shared_of(gated), shared_gate=nn.Linear(H, 1) if shared == "gated" else None,
        renormalize=True, scale=2.0,
    ).to(device)  # fmt: skip
    x = torch.randn(2, 5, H, device=device)
    logits, ids = block.router(x).topk(3)
    gate_up, down = (part.qweight.dequantize()[ids] for part in (block.experts.gate_up, block.experts.down))
    hidden = activate(torch.einsum("bsh,bskih->bski", x, gate_up))
    expected = torch.einsum("bsk,bski,bskhi->bsh", 2 * logits.softmax(-1), hidden, down)
    if shared:
        result = block.shared_down(activate(block.shared_gate_up(x)))
        expected += result * block.shared_gate(x).sigmoid() if shared == "gated" else result
    assert relative_error(block(x), expected) < 4 * exact_bound(device)


@torch.no_grad()
def test_the_clamp_applies_to_the_shared_expert_too(device):
    gate_up = torch.cat([torch.ones(INNER, H), -torch.ones(INNER, H)])
    down = torch.eye(INNER).repeat(2, 1)
    experts = Experts.from_float(gate_up[None], down[None], clamp=10.0)
    shared = Linear.from_float(gate_up), Linear.from_float(down)
    block = MoE(nn.Linear(H, 1), experts, 1, shared=shared, scale=0.5).to(device)
    x = 20 * torch.eye(1, H, device=device)
    assert relative_error(block(x), torch.full_like(x, 1.5 * -99.9955)) < 2 * exact_bound(device)


@pytest.mark.parametrize("precision", ["w4a16", "w4a8", "w4a4"])
def test_experts_pass_on_all_that_they_hold(device, precision):
    options = {"interleave": 1, "up_first": True, "clamp": 1.5, "gate_alpha": 1.702, "up_offset": 1.0}
    options |= {"precision": precision, "weights_on_input": True}
    experts = full_block(**options).experts.to(device)
    x, residual = torch.randn(2, 7, H, dtype=torch.bfloat16, device=device)
    routing = fourge.route(torch.randn(7, E, device=device), 2)
    up, down = experts.gate_up, experts.down
    expected = fourge.moe(
        x, up.qweight, down.qweight, *routing, gate_up_bias=up.bias, down_bias=down.bias, residual=residual,
        gate_up_input_scale=0.002, down_input_scale=0.01, **options,
    )  # fmt: skip
    assert torch.equal(experts(x, *routing, residual=residual), expected)


def test_casting_rounds_only_parameters(device):
    block = full_block()
    buffers = {name: buffer.clone() for name, buffer in block.named_buffers()}
    block.half().to(device, torch.bfloat16)
    assert {parameter.dtype for parameter in block.parameters()} == {torch.bfloat16}
    for name, buffer in block.named_buffers():
        assert (buffer.dtype, buffer.device.type) == (buffers[name].dtype, device)
        assert torch.equal(buffer.cpu(), buffers[name])
    assert block(torch.randn(3, H, dtype=torch.bfloat16, device=device)).dtype == torch.bfloat16


def test_autocast_sets_the_type_of_the_result(device):
    block, x = full_block().to(device), torch.randn(32, H, device=device)
    expected = block(x)
    with torch.autocast(device, torch.float16):
        result = block(x)
    assert result.dtype == torch.float16
    assert ((result - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.01


def test_states_and_copies_hold_the_whole_block(device):
    block, x = full_block(precision="w4a4").to(device), torch.randn(5, H, device=device)
    expected = block(x)
    other, hollow = full_block(precision="w4a4").to(device), full_block(precision="w4a4").to("meta")
    other.load_state_dict(block.state_dict())
    hollow.load_state_dict(copy.deepcopy(block.state_dict()), assign=True)
    clone = copy.deepcopy(block)
    block.experts.down.qweight.codes.zero_()
    assert not torch.equal(block(x), expected)
    for one in (other, hollow, clone):
        assert torch.equal(one(x), expected)


def test_a_state_of_another_format_is_refused():
    with pytest.raises(RuntimeError, match="scales_mxfp4_32"):
        experts_of().load_state_dict(experts_of(format="mxfp4").state_dict())


def test_compiles_as_one_graph_for_any_number_of_tokens(device):
    block = full_block().to(device)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (2, 33):
        x = torch.randn(count, H, device=device)
        assert relative_error(compiled(x), block(x)) < exact_bound(device)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Experts(torch.ones(E, 64, H), torch.ones(E, H, 32)), "gate_up is a Tensor"),
        (lambda: Experts.from_float(torch.ones(E, 64, H), torch.ones(E, H, 48)), "down"),
        (lambda: experts_of(format="fp8"), "gate_up"),
        (lambda: experts_of(activation="swish"), "activation"),
        (lambda: experts_of(down_input_scale=-1.0), "input scale"),
        (lambda: MoE(torch.ones(E, H), experts_of(), 2), "router is a Tensor"),
        (lambda: MoE(nn.Linear(H, E - 1), experts_of(), 2), "router has 7 outputs"),
        (lambda: MoE(nn.Linear(H, E), experts_of(), E + 1), "top_k"),
        (lambda: MoE(nn.Linear(H, E), experts_of(), 2, groups=3), "groups"),
        (lambda: MoE(nn.Linear(H, E), experts_of(), 2, shared=nn.Linear(H, H)), "a pair of"),
        (lambda: MoE(nn.Linear(H, E), experts_of(), 2, shared=shared_of(gated=False)), "shapes"),
        (lambda: MoE(nn.Linear(H, E), experts_of(), 2, shared_gate=nn.Linear(H, 1)), "no shared expert"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, named):
    with pytest.raises(ValueError, match=named):
        make()
