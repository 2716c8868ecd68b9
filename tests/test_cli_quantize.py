import os
import signal
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import fourge
import tiny_models
from checkpoint_readers import assert_compressors_agree, stored_tensors
from command_line import run_fourge
from fourge.checkpoints import open_checkpoint, writer
from fourge.checkpoints.stored import Stored
from tiny_models import transformers
from tiny_moe_models import moe_model

TOKENS = torch.arange(3, 27).view(2, 12)


def assert_same_files(first, second):
    first, second = stored_tensors(first), stored_tensors(second)
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert torch.equal(tensor.flatten().view(torch.uint8), second[name].flatten().view(torch.uint8)), name


@pytest.fixture
def source(tmp_path):
    tiny_models.llama().bfloat16().save_pretrained(tmp_path / "source", max_shard_size="30KB")
    return tmp_path / "source"


def qwen3_vl_moe():
    text = moe_model("Qwen3Moe", moe_intermediate_size=48).config.to_dict()
    del text["model_type"]
    text["rope_parameters"]["mrope_section"] = [4, 2, 2]
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text, vision_config=vision | {"deepstack_visual_indexes": [0]}
    )
    return transformers.Qwen3VLMoeForConditionalGeneration(config).eval()


MODELS = {
    "Qwen3VLMoe": qwen3_vl_moe,
    "llama": lambda: tiny_models.llama(tie_word_embeddings=True),
    "gpt2": tiny_models.gpt2,
    **{
        family: lambda family=family: moe_model(family)
        for family in ("Qwen3Moe", "Mixtral", "GptOss", "Llama4Text", "DeepseekV3", "NemotronH")
    },
}


@pytest.mark.parametrize(("kind", "format"), [*((kind, "nvfp4") for kind in MODELS), ("GptOss", "mxfp4")])
def test_it_writes_what_converting_and_saving_does(tmp_path, capsys, kind, format):
    model = MODELS[kind]()
    model.save_pretrained(tmp_path / "source", max_shard_size="50KB")
    finished = run_fourge(capsys, "quantize", tmp_path / "source", tmp_path / "out", "--format", format)
    assert finished.status == 0
    report = fourge.convert(model, format=format, precision="w4a16")
    assert finished.out.splitlines()[0] == str(report).splitlines()[0]
    assert "Quantizing" in finished.err
    fourge.save_pretrained(model, tmp_path / "saved")
    assert_same_files(tmp_path / "out", tmp_path / "saved")
    with torch.no_grad():
        both = model, fourge.from_pretrained(tmp_path / "out", device="cpu")
        ours, loaded = (one(TOKENS, use_cache=False).logits for one in both)
    assert torch.equal(ours, loaded)


def test_stacks_stored_as_their_transposes(tmp_path, capsys):
    qwen3_vl_moe().save_pretrained(tmp_path / "source")
    assert run_fourge(capsys, "quantize", tmp_path / "source", tmp_path / "upright").status == 0
    tensors = stored_tensors(tmp_path / "source")
    turned = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    assert len(turned) == 4
    save_file(tensors | turned, tmp_path / "source" / "model.safetensors")
    assert run_fourge(capsys, "quantize", tmp_path / "source", tmp_path / "turned").status == 0
    assert_same_files(tmp_path / "upright", tmp_path / "turned")


def test_experts_stored_as_stacks_come_out_one_by_one(tmp_path, capsys):
    model = moe_model("Qwen3Moe")
    for name, original in (("stacks", False), ("single", True)):
        model.save_pretrained(tmp_path / name, save_original_format=original)
        assert run_fourge(capsys, "quantize", tmp_path / name, tmp_path / f"{name}-out").status == 0
    assert_same_files(tmp_path / "stacks-out", tmp_path / "single-out")
    assert_compressors_agree(tmp_path / "stacks-out", 2 * (4 + 3 * 8))


def test_a_diffusers_model(tmp_path, capsys):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "joint_attention_dim": 32}
    model = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, axes_dims_rope=(8, 12, 12), **sizes
    )
    model.save_pretrained(tmp_path / "source")
    assert run_fourge(capsys, "quantize", tmp_path / "source", tmp_path / "out").status == 0
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "diffusion_pytorch_model.safetensors"]
    fourge.save_pretrained(fourge.from_pretrained(tmp_path / "source", device="cpu"), tmp_path / "saved")
    assert_same_files(tmp_path / "out", tmp_path / "saved")
    loaded = fourge.from_pretrained(tmp_path / "saved", device="cpu")
    assert isinstance(loaded.context_embedder, fourge.nn.Linear)


def test_side_files_and_options(tmp_path, capsys, source):
    tiny_models.byte_tokenizer("{{ messages }}").save_pretrained(source)
    for name in ("LICENSE", ".env", "pytorch_model.bin"):
        (source / name).write_text("text")
    options = "--skip", "layers.0", "--skip", "down_proj", "--quantize-head"
    assert run_fourge(capsys, "quantize", source, tmp_path / "out", *options).status == 0
    kept = {
        name for name in os.listdir(source) if "model" not in name and name not in (".env", "config.json")
    }
    assert set(os.listdir(tmp_path / "out")) == kept | {"config.json", "model.safetensors"}
    assert all((source / name).read_bytes() == (tmp_path / "out" / name).read_bytes() for name in kept)
    assert open_checkpoint(tmp_path / "out").entries["lm_head.weight"].format == "nvfp4"
    assert_compressors_agree(tmp_path / "out", 7)


def test_shards_are_written_while_the_model_is_read(tmp_path, capsys, source):
    events = mock.Mock()
    with (
        mock.patch.object(writer, "save_file", lambda *a, real=writer.save_file: (events.write(), real(*a))),
        mock.patch.object(Stored, "read", lambda self, real=Stored.read: (events.read(), real(self))[1]),
    ):
        assert run_fourge(capsys, "quantize", source, tmp_path / "out", "--shard-size", 0.01).status == 0
    reads_between_writes = "".join(call[0][0] for call in events.mock_calls).split("w")
    assert sum(map(len, reads_between_writes)) == len(open_checkpoint(source).entries)
    assert max(map(len, reads_between_writes)) <= 8


def test_no_checkpoint_is_replaced_unasked(tmp_path, capsys, source):
    assert run_fourge(capsys, "quantize", source, tmp_path / "out").status == 0
    assert "give --overwrite" in run_fourge(capsys, "quantize", source, tmp_path / "out").status
    assert (
        run_fourge(capsys, "quantize", source, tmp_path / "out", "--overwrite", "--format", "mxfp4").status
        == 0
    )
    assert (
        "original weights would be lost"
        in run_fourge(capsys, "quantize", source, source, "--overwrite").status
    )
    assert "already quantized" in run_fourge(capsys, "quantize", tmp_path / "out", tmp_path / "twice").status
    assert open_checkpoint(source).dialect == "plain"


def test_no_other_file_is_replaced_unasked(tmp_path, capsys, source):
    (source / "README.md").write_text("the model's")
    (tmp_path / "README.md").write_text("mine")
    assert "already has README.md" in run_fourge(capsys, "quantize", source, tmp_path).status
    assert (tmp_path / "README.md").read_text() == "mine"


def test_a_stopped_run_leaves_nothing(tmp_path, capsys, source):
    with mock.patch.object(
        writer.Writer, "finish", side_effect=lambda *_: signal.raise_signal(signal.SIGTERM)
    ):
        assert run_fourge(capsys, "quantize", source, tmp_path / "out", "--shard-size", 0.01).status != 0
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weight: weight.fill_(torch.nan), "NaN"),
        (lambda weight: weight[1:], "disagrees with the model's"),
    ],
)
def test_a_bad_weight_is_named(tmp_path, capsys, source, change, message):
    name = "model.layers.1.mlp.up_proj.weight"
    file = open_checkpoint(source).entries[name].data.file.path
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(tensors | {name: change(tensors[name])}, file)
    status = run_fourge(capsys, "quantize", source, tmp_path / "out").status
    assert all(part in status for part in (file.name, name, message))
    assert os.listdir(tmp_path) == ["source"]


def test_a_model_that_cannot_be_built_is_refused(tmp_path, capsys, source):
    (source / "config.json").write_text('{"model_type": "\\u001b[2Jnew", "auto_map": {"AutoConfig": "x.Y"}}')
    status = run_fourge(capsys, "quantize", source, tmp_path / "out").status
    assert "cannot build the model" in status
    assert status.isprintable()
    (source / "config.json").unlink()
    assert "has no config.json" in run_fourge(capsys, "quantize", source, tmp_path / "out").status
