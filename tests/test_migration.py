"""What an earlier release stored opens whole. stored_models.py says how that release wrote the file."""

import copy
import gzip
import io
import pickle
from pathlib import Path

import pytest
import torch

import fourge
from stored_models import SETTINGS, Block, Mixture


@pytest.fixture
def stored():
    data = gzip.decompress((Path(__file__).parent / "stored" / "d55ae1d.pt.gz").read_bytes())
    return torch.load(io.BytesIO(data), weights_only=False)


def assert_whole(model, stored, name):
    state, expected = model.state_dict(), stored["states"][name]
    assert state.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (state[key].dtype, state[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(state[key].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), key
    with torch.no_grad():
        torch.testing.assert_close(model(stored["x"]), stored["outputs"][name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["Linear", "MLP", "GatedMLP", "Mixture", *SETTINGS])
def test_a_pickled_module_opens_and_is_stored_again_in_todays_form(stored, name):
    model = stored["modules"][name]
    assert_whole(model, stored, name)
    assert_whole(copy.deepcopy(model), stored, name)
    torch.save(model, file := io.BytesIO())
    assert b"JoinedHalf" not in file.getvalue()
    assert_whole(torch.load(io.BytesIO(file.getvalue()), weights_only=False), stored, name)


def test_a_pickled_model_stays_fused_and_can_be_fused_anew(stored):
    model = stored["modules"]["mxfp4"]
    assert model.mlp._fused_mlp.stands_for(model.mlp)
    assert "rows=[32, 32]" in repr(model)
    model.load_state_dict(stored["states"]["mxfp4"])
    fourge.conversion.unfuse(model)
    assert_whole(model, stored, "mxfp4")
    report = fourge.conversion.fuse(model)
    assert (report.fused, report.joined) == ({"mlp": "norm"}, ["attention"])
    assert_whole(model, stored, "mxfp4")


def test_pickled_tensors_and_reports_open(stored):
    assert [tensor.format for tensor, _ in stored["tensors"]] == list(SETTINGS)
    for tensor, values in stored["tensors"]:
        assert torch.equal(tensor.dequantize(torch.float32), values)
    report, text = stored["report"]
    assert str(report) == text
    assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.parametrize(("format", "precision"), SETTINGS.items())
def test_a_state_without_experts_needs_no_migration(stored, format, precision):
    model = Block().eval()
    fourge.convert(model, format=format, precision=precision)
    model.load_state_dict(stored["states"][format])
    assert_whole(model, stored, format)


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize("name", ["Mixture", *SETTINGS])
def test_convert_like_opens_a_state(stored, name, place):
    with torch.device(place):
        model = (Mixture if name == "Mixture" else Block)().eval()
    fourge.migration.convert_like(model, stored["states"][name], precision=SETTINGS.get(name, "w4a8"))
    model.load_state_dict(copy.deepcopy(stored["states"][name]), assign=place == "meta")
    assert_whole(model, stored, name)


def test_a_state_with_plain_experts_points_to_convert_like():
    from tiny_moe_models import moe_model  # skips without transformers

    earlier, model = moe_model("Qwen3Next"), moe_model("Qwen3Next")
    fourge.convert(earlier, skip=["lm_head", "experts"])
    state = earlier.state_dict()
    fourge.convert(model)
    with pytest.raises(RuntimeError, match=r"fourge\.migration\.convert_like"):
        model.load_state_dict(state, strict=False)

    model = moe_model("Qwen3Next")
    fourge.migration.convert_like(model, state)
    model.load_state_dict(state)
    ids = torch.arange(6)[None]
    with torch.no_grad():
        assert torch.equal(model(ids).logits, earlier(ids).logits)
    assert len(fourge.convert(model).experts) == 2
