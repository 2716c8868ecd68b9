import os
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import fourge
import tiny_models
from command_line import run_fourge
from pretrained_files import Saved


def saved(folder, model, chat_template=None):
    model.save_pretrained(folder)
    tiny_models.byte_tokenizer(chat_template).save_pretrained(folder)
    return folder


@pytest.fixture
def gpt2(tmp_path):
    return saved(tmp_path, tiny_models.gpt2())


@pytest.mark.parametrize("precision", ["w4a16", "w4a8", "w4a4"])
def test_answers_through_the_chat_template(device, capsys, tmp_path, precision):
    from fourge.cli.language_model import REPETITION_PENALTY
    from fourge.cli.terminal import printable

    model = tiny_models.llama().bfloat16()
    saved(tmp_path, model, "<{{ messages[0].content }}>{% if add_generation_prompt %}:{% endif %}")
    options = ("--max-new-tokens", 12, "--precision", precision, "--device", device)
    status, out, err = run_fourge(capsys, "generate", tmp_path, "Hello", *options)

    model = type(model).from_pretrained(tmp_path)
    report = fourge.convert(model, precision=precision)
    tokenizer = tiny_models.byte_tokenizer()
    prompt = torch.tensor([tokenizer.encode("<Hello>:")], device=device)
    answer = model.to(device).generate(prompt, max_new_tokens=12, repetition_penalty=REPETITION_PENALTY)
    assert status == 0
    assert out == printable(tokenizer.decode(answer[0, -12:])) + "\n"
    assert re.search(rf"12 tokens at [\d.]+ tokens/s on {device}, in {precision}", err)
    assert report.memory_summary() in err


def test_runs_a_quantized_checkpoint_in_its_own_precision(device, capsys, tmp_path):
    folder = Saved(tiny_models.llama(), tmp_path).write()
    tiny_models.byte_tokenizer().save_pretrained(folder)
    status, out, err = run_fourge(capsys, "generate", folder, "Hi", "--max-new-tokens", 2, "--device", device)
    assert (status, out[:2]) == (0, "Hi")
    assert "14 layers in nvfp4" in err
    assert f"on {device}, in w4a16" in err


def test_reads_weights_that_are_only_pickled(capsys, gpt2):
    expected = run_fourge(capsys, "generate", gpt2, "--max-new-tokens", 2).out
    torch.save(load_file(gpt2 / "model.safetensors"), gpt2 / "pytorch_model.bin")
    (gpt2 / "model.safetensors").unlink()
    assert run_fourge(capsys, "generate", gpt2, "--max-new-tokens", 2).out == expected != ""


def test_continues_a_default_prompt_up_to_the_end_of_the_context(device, capsys, gpt2):
    from fourge.cli.language_model import TEXT_PROMPT

    status, out, err = run_fourge(capsys, "generate", gpt2, "--device", device)
    assert status == 0
    assert out.startswith(TEXT_PROMPT)
    assert f"{tiny_models.CONTEXT - len(TEXT_PROMPT)} tokens at" in err


def test_sampling_follows_the_seed(device, capsys, gpt2):
    options = ("--temperature", 1, "--max-new-tokens", 8, "--device", device)
    texts = [run_fourge(capsys, "generate", gpt2, "a", "--seed", seed, *options).out for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_text_is_never_interpreted(capsys, gpt2):
    status, out, _ = run_fourge(capsys, "generate", gpt2, "[/red] :cat: \x1b[2J\x9b é", "--max-new-tokens", 1)
    assert status == 0
    assert out.startswith(r"[/red] :cat: \x1b[2J\x9b é")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        (["a" * 200], "the prompt has 200 tokens"),
        (["--device", "tpu"], "'tpu'"),
    ],
)
def test_a_bad_request_gives_one_line(capsys, gpt2, arguments, message):
    status, out, err = run_fourge(capsys, "generate", gpt2, *arguments)
    assert message in status
    assert "\n" not in status
    assert out == err == ""


@pytest.mark.parametrize(
    ("change", "template", "message"),
    [
        (lambda model: None, "{{ raise_exception('no system') }}", "chat template failed: no system"),
        (lambda model: model.resize_token_embeddings(40), None, "but the model has only 40"),
        (lambda model: model.double(), None, "cannot quantize any layer of .*float64"),
    ],
)
def test_a_model_that_cannot_run_gives_one_line(capsys, tmp_path, change, template, message):
    model = tiny_models.llama()
    change(model)
    status = run_fourge(capsys, "generate", saved(tmp_path, model, template)).status
    assert re.fullmatch(f"fourge: .*{message}.*", status)


def test_a_tiny_temperature_takes_the_likeliest_token(capsys, gpt2):
    options = ("--max-new-tokens", 4, "--temperature")
    cold, greedy = (run_fourge(capsys, "generate", gpt2, *options, value).out for value in (1e-45, 0))
    assert cold == greedy


def test_a_truncated_file_gives_one_line(capsys, gpt2):
    os.truncate(gpt2 / "model.safetensors", 100)
    assert re.fullmatch("fourge: cannot load .*", run_fourge(capsys, "generate", gpt2).status)


def test_a_missing_tensor_is_not_made_up(capsys, tmp_path):
    model = tiny_models.llama()
    del model.model.layers[1].mlp.up_proj
    assert (
        "model.layers.1.mlp.up_proj.weight" in run_fourge(capsys, "generate", saved(tmp_path, model)).status
    )


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("pass", "cannot load 'nobody/nothing'"),
        ("sys.modules['transformers'] = None", "fourge[transformers]"),
    ],
)
def test_an_unknown_model_or_a_missing_extra_gives_one_line(setup, message):
    script = f"import runpy, sys; {setup}; runpy.run_module('fourge', run_name='__main__')"
    command = [sys.executable, "-c", script, "generate", "nobody/nothing"]
    process = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    assert process.returncode == 1
    assert message in process.stderr
    assert len(process.stderr.splitlines()) == 1
