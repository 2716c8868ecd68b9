"""`convert` on the experts and routers of transformers models."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fourge
from fourge.conversion.gate_probe import match_formula
from fourge.nn.expert_formula import ExpertFormula
from tiny_models import VOCABULARY
from tiny_moe_models import FAMILIES, moe_model
from twins import convert_with_twin, exact_bound, relative_error

pytestmark = pytest.mark.usefixtures("no_grad")

MAIN_FAMILIES = ["Qwen3Moe", "DeepseekV3", "GptOss"]
OWN_ROUTERS = {"Gemma4Text", "DeepseekV4", "Llama4Text"}


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def tokens(device="cpu"):
    return torch.randint(VOCABULARY, (6, 5), device=device)


def assert_alike(result, expected):
    """On a GPU, TF32 may tip a token's choice between two experts that all but tie."""
    errors = (result - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert (errors.median() if result.is_cuda else errors.max()) < 10 * exact_bound(result.device)


def qwen_block():
    return moe_model("Qwen3Moe", num_hidden_layers=1).model.layers[0].mlp


def with_methods(module, **methods):
    module.__class__ = type(type(module).__name__, (type(module),), methods)


@pytest.mark.parametrize(
    ("family", "format"), [*((family, "nvfp4") for family in FAMILIES), ("GptOss", "mxfp4")]
)
def test_matches_the_dequantized_model(device, family, format):
    model = moe_model(family).to(device)
    x = tokens(device)
    before = model(x, use_cache=False).logits
    report, twin = convert_with_twin(model, format)
    assert (len(report.experts), report.skipped_experts) == (2, {})
    assert len(report.fusion.routers) == (0 if family in OWN_ROUTERS else 2)
    assert not [name for name in report.converted if "router" in name or name.endswith("gate")]
    logits = model(x, use_cache=False).logits
    assert_alike(logits, twin(x, use_cache=False).logits)
    assert relative_error(logits, before) > 0.02


@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
@pytest.mark.parametrize("asked_before", [False, True])
def test_router_logits_are_still_recorded(family, asked_before):
    model, x = moe_model(family), tokens()
    if asked_before:  # transformers installs its hooks when first asked
        model(x, output_router_logits=True)
    report, twin = convert_with_twin(model)
    result, expected = (one(x, output_router_logits=True) for one in (model, twin))
    assert len(report.fusion.routers) == len(result.router_logits) == 2
    assert_alike(torch.stack(result.router_logits), torch.stack(expected.router_logits))
    assert relative_error(result.aux_loss, expected.aux_loss) < 1e-4


@pytest.mark.parametrize("family", [*MAIN_FAMILIES, "Llama4Text"])
def test_generates_compiles_and_copies(device, family):
    model, x = moe_model(family).to(device), tokens(device)
    fourge.convert(model, precision="w4a16")
    logits = model(x, use_cache=False).logits
    generated = model.generate(
        x, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    assert_alike(torch.stack(generated.logits, 1), model(generated.sequences).logits[:, 4:-1])
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_alike(compiled(x, use_cache=False).logits, logits)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(clone(x, use_cache=False).logits, logits)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
@pytest.mark.parametrize("precision", ["w4a16", "w4a8", "w4a4"])
def test_a_saved_state_loads_into_a_block_on_the_meta_device(device, tmp_path, family, precision):
    safetensors = pytest.importorskip("safetensors.torch")
    block = moe_model(family, num_hidden_layers=1).model.layers[0].mlp.bfloat16()
    restored = copy.deepcopy(block).to("meta")
    for one in (block, restored):
        assert len(fourge.convert(one, precision=precision).fusion.routers) == 1
    safetensors.save_file(block.state_dict(), tmp_path / "block.safetensors")
    restored.load_state_dict(safetensors.load_file(tmp_path / "block.safetensors"), assign=True)
    x = torch.randn(2, 5, 64, dtype=torch.bfloat16, device=device)
    result, expected = (one.to(device)(x)[0] for one in (restored, block))
    assert result.dtype == torch.bfloat16
    assert torch.equal(result, expected)


def test_the_report_names_experts_and_routers():
    model = moe_model("Qwen3Moe")
    lines = str(fourge.convert(model, skip=["lm_head", "layers.0.mlp"])).splitlines()
    assert lines[2:5] == [
        "Converted 1 of 2 sets of experts to nvfp4, in w4a8: model.layers.1.mlp.experts",
        "Skipped model.layers.0.mlp.experts: matches the skip pattern 'layers.0.mlp'",
        "Fused 1 router: model.layers.1.mlp.gate",
    ]
    again = fourge.convert(model)
    assert again.skipped_experts == {"model.layers.1.mlp.experts": "already quantized"}
    assert len(again.fusion.routers) == 2


def soft_capped_gate(self, z):
    gate, up = (30 * torch.tanh(z / 30)).chunk(2, dim=-1)
    return F.silu(gate) * up


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda experts: with_methods(experts, _apply_gate=soft_capped_gate), {}, "an activation"),
        (lambda experts: setattr(experts, "act_fn", nn.Mish()), {}, "an activation"),
        (lambda experts: with_methods(experts, forward=lambda self, x, *_: x), {}, "forward pass"),
        (lambda experts: setattr(experts, "forward", experts.forward), {}, "forward pass"),
        (lambda experts: setattr(experts, "has_post_expert_norm", True), {}, "normalizes"),
        (lambda experts: experts.register_buffer("scale", torch.ones(8)), {}, "other tensors"),
        (lambda experts: experts.down_proj[7, 0].fill_(torch.inf), {}, "infinity"),
        (lambda experts: experts.double(), {}, "float64"),
        (lambda experts: None, {"format": "fp8"}, "nvfp4 or mxfp4"),
    ],
)
def test_experts_that_moe_does_not_compute_stay(change, options, reason):
    block = qwen_block()
    experts = block.experts
    change(experts)
    report = fourge.convert(block, **options)
    assert block.experts is experts
    assert reason in report.skipped_experts["experts"]
    assert (report.experts, report.fusion.routers) == ([], [])


def test_experts_alone_are_refused():
    with pytest.raises(ValueError, match="convert its block"):
        fourge.convert(qwen_block().experts)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b: a * F.gelu(b), ExpertFormula("gelu", up_first=True)),
        (lambda a, b: F.gelu(a.float(), approximate="tanh") * b.float(), ExpertFormula("gelu_tanh")),
        (lambda a, b: F.relu(a) ** 2 * (b - 0.5), ExpertFormula("relu2", up_offset=-0.5)),
        (lambda a, b: F.silu(a.clamp(max=500)) * b.clamp(-500, 500), ExpertFormula(clamp=500)),
        (lambda a, b: a * torch.sigmoid(1.702 * a) * b, ExpertFormula(gate_alpha=1.702)),
        (lambda a, b: F.silu(a).clamp(max=7) * b.clamp(-7, 7), None),
        (lambda a, b: F.silu(a.clamp(max=7)) * b.clamp(max=7), None),
        (lambda a, b: F.silu(a.clamp(max=500)) * b, None),
        (lambda a, b: F.silu(a) * b * 1.001, None),
        (lambda a, b: F.dropout(F.silu(a) * b, 0.01), None),
        (lambda a, b: F.silu(a) * b.roll(1, -1), None),
    ],
)
def test_a_gate_is_known_by_its_values(function, expected):
    assert match_formula(lambda z: function(*z.chunk(2, dim=-1)), 64, gated=True) == expected


def router_with(change_logits=lambda self, logits: logits, change_weights=lambda weights: weights):
    def forward(self, x):
        logits = F.linear(x, self.weight)
        weights, ids = change_logits(self, logits).softmax(-1).topk(self.top_k)
        return logits, change_weights(weights), ids

    return forward


@pytest.mark.parametrize(
    ("forward", "fused"),
    [
        (router_with(), True),
        (router_with(lambda self, logits: logits.clamp(max=50)), False),
        (router_with(lambda self, logits: logits * 1.01), False),
        (router_with(lambda self, logits: logits / 2 if logits.max() > 50 else logits), False),
        (
            router_with(lambda self, logits: logits + torch.rand_like(logits) if self.training else logits),
            False,
        ),
        (router_with(change_weights=lambda weights: weights / (weights.sum(-1, keepdim=True) + 0.01)), False),
    ],
)
def test_only_a_router_that_route_computes_is_fused(forward, fused):
    block = qwen_block()
    with_methods(block.gate, forward=forward)
    report, twin = convert_with_twin(block)
    assert (report.fusion.routers, list(report.fusion.own_routers)) == (
        (["gate"], []) if fused else ([], ["gate"])
    )
    x = torch.randn(1, 9, 64)
    assert_alike(block(x), twin(x))


def test_a_router_with_dropout_is_not_fused():
    block = qwen_block()
    block.gate.dropout = nn.Dropout(0.1).eval()
    with_methods(block.gate, forward=router_with(lambda self, logits: self.dropout(logits)))
    assert list(fourge.convert(block).fusion.own_routers) == ["gate"]


def test_a_block_that_reads_the_routing_keeps_its_router():
    def forward(self, x):
        _, weights, ids = self.gate(x[0])
        self.load = F.one_hot(ids, 8).sum((0, 1))  # takes only int64
        return self.experts(x[0], ids, weights)

    block = qwen_block()
    with_methods(block, forward=forward)
    assert "does more with the routing" in fourge.convert(block).fusion.own_routers["gate"]
    block(torch.randn(1, 9, 64))
    assert block.load.sum() == 27


def test_a_fused_router_follows_changes_and_can_be_unfused():
    block, x = qwen_block(), torch.randn(9, 64)
    own_class = type(block.gate)
    fourge.convert(block)
    assert block.gate(x)[2].dtype == torch.int32
    block.gate.weight.neg_()
    assert torch.equal(block.gate(x)[2].long(), own_class.forward(block.gate, x)[2])
    block.gate.top_k = 5
    assert block.gate(x)[2].shape == (9, 5)
    fourge.conversion.unfuse(block)
    assert type(block.gate) is own_class
    assert fourge.conversion.fuse(block, "experts").routers == []
    assert fourge.conversion.fuse(block, "gate").routers == ["gate"]
    assert (block.gate(x)[2].shape, block.gate(x)[2].dtype) == ((9, 5), torch.int32)


def test_converting_draws_no_random_numbers():
    block = qwen_block()
    state = torch.get_rng_state()
    fourge.convert(block)
    assert torch.equal(torch.get_rng_state(), state)
