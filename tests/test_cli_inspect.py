import re

import pytest
import torch

import fourge
import tiny_models
from checkpoint_files import E4M3, comfyui, modelopt, modelopt_config, ones, write
from command_line import run_fourge
from tiny_moe_models import moe_model


@pytest.mark.parametrize("make", [tiny_models.llama, tiny_models.gpt2, lambda: moe_model("Mixtral")])
def test_it_foretells_what_is_fused(tmp_path, capsys, make):
    model = make()
    report = fourge.convert(model, skip=["lm_head", "1.mlp.up_proj"])
    fourge.save_pretrained(model, tmp_path)
    status, out, _ = run_fourge(capsys, "inspect", tmp_path)
    assert status == 0
    assert report.fusion.lines()
    assert all(f"  {line}\n" in out for line in report.fusion.lines())
    assert ("Fused the experts of 2 layers" in out) == bool(report.experts)
    assert out.endswith("Nothing suspect\n")


def test_formats_and_sizes(tmp_path, capsys):
    fp8 = {"f.weight": torch.ones(64, 64).to(E4M3), "f.weight_scale": torch.tensor(0.5)}
    layers = {"a": {"quant_algo": "NVFP4"}, "f": {"quant_algo": "FP8"}}
    tensors = modelopt("a", ones(128, 128)) | fp8 | {"norm": torch.ones(500).bfloat16()}
    write(tmp_path, tensors, modelopt_config("MIXED_PRECISION", quantized_layers=layers), shards=2)
    status, out, _ = run_fourge(capsys, "inspect", tmp_path, "--tensors")
    lines = [re.sub(" +", " ", line).strip() for line in out.splitlines()]
    assert (status, lines[:2]) == (
        0,
        [f"{tmp_path}: modelopt, 14.3 kB in 2 files", "Default precision: w4a8"],
    )
    rows = {"nvfp4 nvfp4 1 16,384 9.2 kB 4.50", "fp8 fp8 1 4,096 4.1 kB 8.01", "bfloat16 1 500 1.0 kB 16.00"}
    assert rows | {"a.weight nvfp4 [128, 128]"} < set(lines)


def test_it_names_what_is_suspect_or_damaged(tmp_path, capsys):
    damaged = ones()
    damaged.scales[0, 0] = 0x7F
    tensors = modelopt("q_proj", ones(), input_scale=0.0) | modelopt("k_proj", ones(g=2.0))
    tensors |= modelopt("zero", ones(g=0.0)) | modelopt("bad", damaged) | {"norm": torch.tensor([torch.nan])}
    write(tmp_path, tensors, modelopt_config(ignore=["zero"]))
    status, out, _ = run_fourge(capsys, "inspect", tmp_path)
    assert status == "fourge: 1 of 5 tensors cannot be loaded"
    for finding in (
        r"'zero\.weight' is quantized, but the configuration excludes it",
        r"'zero\.weight' is all zeros",
        r"'q_proj\.weight' was not calibrated",
        r"'[qk]_proj' has another global scale",
        r"'norm' holds a NaN",
        r"Damaged:\n.*model\.safetensors: tensor 'bad\.weight_scale'.*NaN",
    ):
        assert re.search(finding, out)
    assert run_fourge(capsys, "inspect", tmp_path, "--quick").status == 0


def test_it_compares_weights_with_the_model(tmp_path, capsys):
    tensors = modelopt("model.layers.0.mlp.up_proj", ones()) | modelopt("stray", ones())
    write(tmp_path, tensors, tiny_models.llama().config.to_dict() | modelopt_config())
    out = run_fourge(capsys, "inspect", tmp_path).out
    assert "up_proj.weight' is [64, 64], but the model's is [160, 64]" in out
    assert "'stray.weight' is quantized, but LlamaForCausalLM has no place for it" in out


def test_an_ambiguous_file_needs_options(tmp_path, capsys):
    write(tmp_path, comfyui("a", ones(128, 64)))
    assert re.search("ambiguous nibble order.*--nibbles", run_fourge(capsys, "inspect", tmp_path).status)
    assert (
        run_fourge(capsys, "inspect", tmp_path, "--nibbles", "high-first", "--scale-layout", "tiled").status
        == 0
    )


def test_names_stay_text(tmp_path, capsys):
    name = "[bold]\x1b[2J\n:smile:"
    folder = write(tmp_path / name, modelopt(name, ones(g=0.0)))
    out = run_fourge(capsys, "inspect", folder, "--tensors").out
    assert out.count(r"[bold]\x1b[2J\n:smile:") == 4
    (folder / "model.safetensors").write_bytes(b"")
    assert run_fourge(capsys, "inspect", folder).status.isprintable()
