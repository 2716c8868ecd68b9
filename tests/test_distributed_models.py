"""`from_pretrained` with `expert_group`, and the example."""

import os
import runpy
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import fourge
import tiny_models
from fourge.checkpoints import Experts
from fourge.distributed import ExpertParallel
from ranks import on_ranks
from tiny_moe_models import moe_model
from twins import exact_bound, relative_error

EXAMPLE = Path(__file__).parents[1] / "examples" / "expert_parallel.py"
# Under torchrun, three processes would each spend many seconds on imports.
TWO_RANKS = """
import os, runpy, sys
os.environ["CUDA_VISIBLE_DEVICES"] = ""
import fourge.integrations.transformers_models, transformers.models.qwen3_moe.modeling_qwen3_moe
child = os.fork()
os.environ.update(RANK="0" if child else "1", WORLD_SIZE="2")
runpy.run_path(sys.argv.pop(), run_name="__main__")
sys.stdout.flush()
os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
"""


@pytest.fixture
def load(monkeypatch):
    """transformers changes global state while it builds a model, so threads take turns at that."""
    from fourge.integrations import transformers_models

    build, turn, built = transformers_models.build, threading.Lock(), threading.Barrier(2, timeout=60)

    def build_in_turn(request):
        if threading.current_thread() is threading.main_thread():
            return build(request)
        with turn:
            outline = build(request)
        built.wait()
        return outline

    monkeypatch.setattr(transformers_models, "build", build_in_turn)
    return lambda folder, group=None, **more: fourge.from_pretrained(
        folder, device="cpu", expert_group=group, **more
    )


def saved(model, folder):
    fourge.convert(model, precision="w4a16")
    fourge.save_pretrained(model, folder)
    return folder


@pytest.mark.parametrize("family", ["Qwen3Moe", "DeepseekV3", "GptOss", "Llama4Text"])
def test_ranks_read_their_own_experts_and_give_the_same_logits(load, monkeypatch, tmp_path, family):
    whole, read, ranges = load(saved(moe_model(family), tmp_path)), Experts.read, set()
    monkeypatch.setattr(Experts, "read", lambda *given: ranges.add(given[1]) or read(*given))
    models = on_ranks(2, lambda group: load(tmp_path, group, expert_options={"timeout": 30}))
    layers = [next(part for part in one.modules() if isinstance(part, ExpertParallel)) for one in models]
    half = layers[0].num_experts // 2
    assert ranges == {range(half), range(half, 2 * half)}
    assert [len(layer.down.codes) for layer in layers] == [half, half]

    def work(group):
        ids = torch.arange(5 + 6 * group.rank())[None] + group.rank()
        with torch.no_grad():
            return relative_error(
                *(one(ids, use_cache=False).logits for one in (models[group.rank()], whole))
            )

    assert max(on_ranks(2, work)) < exact_bound("cpu")
    with pytest.raises(ValueError, match="only one rank's experts"):
        fourge.save_pretrained(models[0], tmp_path / "again")
    assert not (tmp_path / "again").exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: moe_model("Qwen3Moe", num_experts=5), "5 experts, which 2 ranks cannot share"),
        (tiny_models.llama, "has no quantized experts"),
    ],
)
def test_models_that_cannot_be_shared_are_refused(load, tmp_path, model, message):
    def work(group):
        with pytest.raises(ValueError, match=message):
            load(tmp_path, group)

    saved(model(), tmp_path)
    on_ranks(2, work)


def test_the_example_generates_what_one_process_does(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.run(
        [sys.executable, "-", EXAMPLE], env=os.environ | place | {"OMP_NUM_THREADS": "1"},
        input=TWO_RANKS, stdout=subprocess.PIPE, text=True, timeout=300, check=True,
    ).stdout  # fmt: skip
    runpy.run_path(str(EXAMPLE))["write_tiny_checkpoint"](tmp_path)
    whole = fourge.from_pretrained(tmp_path, device="cpu")
    for rank in range(2):
        tokens = whole.generate(torch.arange(1, 4 + rank)[None], max_new_tokens=4 + 3 * rank, do_sample=False)
        assert f"rank {rank}, experts {range(4 * rank, 4 * rank + 4)}: {tokens[0].tolist()}" in printed
