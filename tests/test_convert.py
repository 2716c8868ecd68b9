import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fourge
from twins import convert_with_twin, exact_bound, relative_error


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64, bias=False)).to(device)


def holding(**modules):
    return nn.ModuleDict(modules)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_computes_what_the_dequantized_model_does(device, format):
    model = mlp(device).eval()
    report, twin = convert_with_twin(model, format)
    x = torch.randn(2, 5, 64, device=device)
    assert report.converted == ["0", "2"]
    assert relative_error(model(x).detach(), twin(x).detach()) < 2 * exact_bound(device)
    assert not model[0].training


def test_defaults_are_nvfp4_in_w4a8_without_the_head():
    model = holding(body=nn.Linear(64, 64), lm_head=nn.Linear(64, 64))
    report = fourge.convert(model)
    assert (model.body.format, model.body.precision) == ("nvfp4", "w4a8")
    assert list(report.skipped) == ["lm_head"]


def test_report_counts_four_and_a_half_bits_a_weight():
    model = holding(big=nn.Linear(1024, 512, bias=False), odd=nn.Linear(10, 10, bias=False)).bfloat16()
    report = fourge.convert(model)
    assert report.bytes_before == 2 * (1024 * 512 + 100)
    assert report.bytes_after == 1024 * 512 * 9 // 16 + 4 + 200
    assert str(report).splitlines() == [
        "Converted 1 of 2 linear layers to nvfp4, in w4a8: big",
        "Skipped odd: its input width, 10, is no multiple of 16",
        "Weight memory: 295.1 kB, from 1.0 MB (753.7 kB saved)",
    ]


@pytest.mark.parametrize(
    ("skip", "skipped"),
    [
        ("mlp.gate", ["layers.1.mlp.gate", "layers.10.mlp.gate"]),
        (["layers.1"], ["layers.1.mlp.gate", "layers.1.mlp.gate_proj"]),
        (iter(["layers.10.*_proj"]), ["layers.10.mlp.gate_proj"]),
        (["proj", "ate"], []),
        (None, []),
    ],
)
def test_skip_patterns_match_whole_parts_of_names(skip, skipped):
    blocks = {
        key: holding(mlp=holding(gate=nn.Linear(32, 4), gate_proj=nn.Linear(32, 4))) for key in ("1", "10")
    }
    report = fourge.convert(holding(layers=holding(**blocks)), skip=skip)
    assert list(report.skipped) == skipped
    assert len(report.converted) == 4 - len(skipped)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def changed(change):
    layer = nn.Linear(48, 8)
    with torch.no_grad():
        change(layer)
    return layer


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Doubling(48, 8), "forward pass"),
        (changed(lambda layer: setattr(layer, "forward", torch.neg)), "forward pass"),
        (changed(parametrizations.weight_norm), "not a plain parameter"),
        (changed(lambda layer: prune.identity(layer, "weight")), "not a plain parameter"),
        (changed(lambda layer: layer.register_buffer("extra", torch.ones(1))), "holds more"),
        (changed(lambda layer: layer.weight[3, 5].fill_(torch.nan)), "NaN"),
        (changed(lambda layer: layer.weight[3, 5].fill_(-torch.inf)), "infinity"),
        (changed(nn.Module.double), "float64"),
        (nn.Linear(40, 8), "no multiple of 16"),
    ],
)
def test_layers_that_cannot_be_replaced_stay(layer, reason):
    model = holding(kept=layer, other=nn.Linear(32, 8))
    report = fourge.convert(model)
    assert model.kept is layer
    assert reason in report.skipped["kept"]
    assert report.converted == ["other"]


def test_the_width_must_fit_the_chosen_format():
    assert "multiple of 32" in fourge.convert(holding(a=nn.Linear(48, 8)), format="mxfp4").skipped["a"]


def test_a_tied_head_stays_tied():
    model = holding(embedding=nn.Embedding(100, 64), head=nn.Linear(64, 100))
    model.head.weight = model.embedding.weight
    report = fourge.convert(model)
    assert report.skipped == {"head": "its weight is tied to embedding.weight"}
    assert model.head.weight is model.embedding.weight
    assert report.bytes_saved == 0


def test_a_shared_module_stays_shared():
    layer, block = nn.Linear(64, 64), mlp()
    model = holding(a=layer, b=holding(c=layer), d=block, e=block)
    assert fourge.convert(model).converted == ["a", "d.0", "d.2"]
    assert isinstance(model.a, fourge.nn.Linear)
    assert model.b.c is model.a


def test_a_shared_module_is_skipped_by_any_of_its_names():
    layer = nn.Linear(64, 64)
    assert fourge.convert(holding(a=layer, b=layer), skip="b").converted == []


def test_hooks_and_attributes_carry_over():
    model = mlp()
    model[2].role = "down"
    handle = model[2].register_forward_hook(lambda module, args, kwargs, y: y * 0, with_kwargs=True)
    fourge.convert(model)
    x = torch.randn(3, 64)
    assert isinstance(model[2], fourge.nn.Linear)
    assert model[2].role == "down"
    assert not model(x).any()
    handle.remove()
    assert model(x).any()


def test_converting_twice_changes_nothing():
    model = mlp()
    fourge.convert(model)
    layers = list(model)
    report = fourge.convert(model, format="mxfp4")
    assert report.skipped == {"0": "already quantized", "2": "already quantized"}
    assert list(model) == layers


@pytest.mark.parametrize("options", [{"format": "w4a8"}, {"format": "int4"}, {"precision": "fast"}])
def test_bad_options_leave_the_model_alone(options):
    model = mlp()
    with pytest.raises(ValueError, match=next(iter(options.values()))):
        fourge.convert(model, **options)
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize("options", [{"fuse": 1}, {"skip": [nn.Linear]}, {"skip": len}])
def test_patterns_must_be_strings(options):
    model = mlp()
    with pytest.raises(ValueError, match=f"convert: {next(iter(options))} holds"):
        fourge.convert(model, **options)
    assert type(model[0]) is nn.Linear


def test_a_lone_layer_is_refused_with_advice():
    with pytest.raises(ValueError, match="from_float"):
        fourge.convert(nn.Linear(64, 64))


@pytest.mark.parametrize("skip", [(), "layers.0"])
@torch.no_grad()
def test_pytorch_encoder_calls_the_quantized_layers(device, skip):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(device).eval()
    report, twin = convert_with_twin(model, skip=skip)
    assert "MultiheadAttention" in report.skipped["layers.1.self_attn.out_proj"]
    x = torch.randn(2, 6, 64, device=device)
    padding = torch.arange(6, device=device) >= torch.tensor([[6], [4]], device=device)
    expected = twin.layers[1](twin.layers[0](x, None, padding), None, padding)
    assert relative_error(model(x, None, padding)[~padding], expected[~padding]) < 4 * exact_bound(device)

    exact = model(x)
    model.layers[1].linear1.precision = "w4a4"
    assert not torch.equal(model(x), exact)


def test_a_model_on_the_meta_device_takes_a_saved_one(device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model, empty = mlp(device), mlp("meta")
    assert fourge.convert(empty) == fourge.convert(model)
    safetensors.save_file(model.state_dict(), tmp_path / "model.safetensors")
    empty.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"), assign=True)
    x = torch.randn(3, 64, device=device)
    assert torch.equal(empty.to(device)(x), model(x))


class Allocations(TorchDispatchMode):
    """Notes the largest new tensor, and how many of the old weights live at each large quantization."""

    def __init__(self, weights):
        super().__init__()
        self.weights = [weakref.ref(weight) for weight in weights]
        self.largest = 0
        self.alive = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            sizes = [leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
            self.largest = max([self.largest, *sizes])
        if operation is torch.ops.fourge.quantize.default and len(args[0]) > 1:
            self.alive.append(sum(weight() is not None for weight in self.weights))
        return result


def test_weights_are_freed_one_by_one_and_never_copied(device):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False, device=device) for _ in range(3)))
    with Allocations(model.parameters()) as seen:
        fourge.convert(model)
        model.half()(torch.ones(1, 256, device=device, dtype=torch.float16))
    assert seen.alive == [3, 2, 1]
    assert seen.largest == 256 * 256 // 2
