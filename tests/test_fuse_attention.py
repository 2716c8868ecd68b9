"""Q, K and V as one product: when they are joined, and that nothing else changes."""

import copy
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn

import fourge
from fourge.conversion import fuse, unfuse
from fourge.conversion.report import weight_bytes
from fused_calls import convert_both_ways, norms_and_products
from twins import exact_bound, relative_error

WIDTH = 64

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


class Attention(nn.Module):
    def __init__(self, queries=128, keys=48):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(WIDTH, rows) for rows in (queries, keys, keys))

    def forward(self, x):
        # These views need contiguous results.
        return torch.cat([self.q_proj(x).view(-1), 2 * self.k_proj(x).view(-1), 3 * self.v_proj(x).view(-1)])


class Cross(Attention):
    def forward(self, x):
        context = x.flip(0)
        return torch.cat([self.q_proj(x), self.k_proj(context), self.v_proj(context)], -1)


class Overwriting(Attention):
    def forward(self, x):
        x = x.clone()
        q = self.q_proj(x)
        x += 1
        return torch.cat([q, self.k_proj(x), self.v_proj(x)], -1)


class Delegating(Attention):
    """Like diffusers' attention, whose source does not show what the projections are given."""

    def forward(self, x, processor=Cross.forward):
        return processor(self, x)


def sample(device="cpu"):
    return torch.randn(2, 5, WIDTH, device=device)


def products(model, *arguments):
    return norms_and_products(model, *arguments)[1]


def assert_agree(model, twin, x, *arguments):
    assert relative_error(model(x, *arguments), twin(x, *arguments)) < 2 * exact_bound(x.device)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8"])
def test_three_projections_become_one_product_over_one_copy(device, format):
    model, x = Attention().to(device), sample(device)
    fourge.convert(model, format=format, precision="w4a16", fuse=False)
    twin, codes = copy.deepcopy(model), weakref.ref(model.k_proj.codes)
    assert str(fuse(model)) == "Joined Q, K and V in the model itself"
    assert codes() is None
    assert weight_bytes(model) <= weight_bytes(twin) + 4 * model.joined_qkv.qweight.shape[0]
    assert (products(model, x), products(twin, x)) == (1, 3)
    assert_agree(model, twin, x)
    for name in ("q_proj", "k_proj", "v_proj"):  # the first two start a tile of scales
        assert_agree(model.get_submodule(name), twin.get_submodule(name), x)
    for part, expected in zip(model.state_dict().items(), twin.state_dict().items(), strict=True):
        assert part[0] == expected[0]
        assert torch.equal(part[1].float(), expected[1].float())

    unfuse(model)
    assert [type(part) for part in model.modules()] == [type(part) for part in twin.modules()]
    assert torch.equal(model(x), twin(x))


@pytest.mark.parametrize("kind", [Cross, Overwriting])
def test_projections_of_different_inputs_stay_apart(kind):
    assert convert_both_ways(kind())[0].joined == []


def test_another_input_gets_its_own_product(device):
    model = Delegating().to(device)
    report, twin = convert_both_ways(model)
    assert report.joined == [""]
    assert_agree(model, twin, sample(device))


def test_a_result_is_given_out_once():
    def twice(attention, x):
        return attention.q_proj(x).zero_() + attention.q_proj(x)

    model = Delegating()
    assert_agree(model, convert_both_ways(model)[1], sample()[:1, :1], twice)


def test_nothing_outlives_a_call_that_fails():
    def failing(attention, x):
        attention.q_proj(x)
        raise KeyError

    model, x = Delegating(), sample()
    _, twin = convert_both_ways(model)
    with pytest.raises(KeyError):
        model(x, failing)
    assert_agree(model.k_proj, twin.k_proj, x.neg_())


def test_threads_do_not_see_each_others_results():
    def interrupted(attention, x):
        q = attention.q_proj(x)
        thread = threading.Thread(target=attention, args=(-x, Attention.forward))
        thread.start()
        thread.join()
        return torch.cat([q, attention.k_proj(x), attention.v_proj(x)], -1)

    model, x = Delegating(), sample()
    assert_agree(model, convert_both_ways(model)[1], x, interrupted)
    assert products(model, x, interrupted) == 1


CHANGES = {
    "hook": lambda model: model.k_proj.register_forward_hook(lambda module, args, result: -result),
    "hook that overwrites": lambda model: model.k_proj.register_forward_pre_hook(lambda _, x: x[0].neg_()),
    "adapter": lambda model: setattr(model, "v_proj", nn.Sequential(model.v_proj, nn.Tanh())),
    "precision": lambda model: setattr(model.v_proj, "precision", "w4a4"),
    "activation": lambda model: setattr(model.k_proj, "activation", "relu"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_after_joining_take_effect(name):
    model, x = Attention(), sample()
    _, twin = convert_both_ways(model)
    before = model(x)
    for each in (model, twin):
        CHANGES[name](each)
    assert relative_error(model(x.clone()), before) > 1e-3
    assert relative_error(model(x.clone()), twin(x.clone())) < exact_bound("cpu")


def smoothed(*factors):
    model = Attention()
    for (name, layer), factor in zip(model.named_children(), factors, strict=True):
        smooth = torch.full((WIDTH,), factor)
        setattr(model, name, fourge.nn.Linear(fourge.quantize(layer.weight), smooth=smooth))
    return model


def test_only_layers_that_smooth_alike_share_a_product():
    model, unlike, x = smoothed(2.0, 2.0, 2.0), smoothed(2.0, 2.0, 3.0), sample()
    twin = copy.deepcopy(model)
    assert (fuse(model).joined, fuse(unlike).joined) == ([""], [])
    assert products(model, x) == 1
    assert_agree(model, twin, x)
    model.load_state_dict(unlike.state_dict())
    assert_agree(model, unlike, x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_joined_and_has_weights_of_its_own(device, duplicate):
    model, x = Attention(), sample(device)
    fourge.convert(model)
    other, expected = duplicate(model).to(device), model.to(device)(x)
    model.joined_qkv.codes.zero_()
    assert products(other, x) == 1
    assert torch.equal(other(x), expected)


def test_compiles_once_to_one_product(device):
    model, graphs = Attention().to(device), []
    fourge.convert(model)
    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for tokens in (3, 70):
        x = torch.randn(tokens, WIDTH, device=device)
        assert torch.equal(compiled(x), model(x))
    assert [graph.code.count("torch.ops.fourge.") for graph in graphs] == [1]
