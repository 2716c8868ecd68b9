"""Times `fourge.load_weights` against copying every tensor with safetensors, and compares peak memory.

    python bench/load_weights.py [CASE]...

Each case is a checkpoint of random codes in a temporary folder, which is then in the page cache. Every
run is a process of its own, the contenders take turns, and the medians are printed. Times are the
process's CPU time on one thread, which other work on the machine hardly changes.
"""

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import fourge
from fourge.checkpoints import open_checkpoint

ROUNDS = 7
SHARDS = 4


def nvfp4(stem: str, rows: int, columns: int) -> dict[str, torch.Tensor]:
    return {
        f"{stem}.weight": torch.randint(256, (rows, columns // 2), dtype=torch.uint8),
        f"{stem}.weight_scale": torch.randint(127, (rows, columns // 16)).byte().view(torch.float8_e4m3fn),
        f"{stem}.weight_scale_2": torch.rand(()),
        f"{stem}.input_scale": torch.rand(()),
    }


def dense(layer: int) -> dict[str, torch.Tensor]:
    """Two layers of Llama-3.1-8B."""
    shapes = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(14336, 4096)] * 2 + [(4096, 14336)]
    parts = (nvfp4(f"layers.{layer}.{index}", *shape) for index, shape in enumerate(shapes * 2))
    return {name: tensor for part in parts for name, tensor in part.items()}


def experts(layer: int, count: int, hidden: int, inner: int) -> dict[str, torch.Tensor]:
    shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    stems = (
        (f"layers.{layer}.experts.{e}.{name}", shape) for e in range(count) for name, shape in shapes.items()
    )
    return {name: tensor for stem, shape in stems for name, tensor in nvfp4(stem, *shape).items()}


def comfyui(layer: int) -> dict[str, torch.Tensor]:
    """These shapes fill whole tiles, so the same bytes will do."""
    tensors, mark = dense(layer), list(json.dumps({"format": "nvfp4"}).encode())
    stems = [name.removesuffix("weight") for name in tensors if name.endswith("weight")]
    return tensors | {f"{stem}comfy_quant": torch.tensor(mark, dtype=torch.uint8) for stem in stems}


def transposed(layer: int) -> dict[str, torch.Tensor]:
    """ModelOpt's stacks for Llama-4 Scout, with four experts."""
    tensors = {}
    for name, (rows, columns) in {"gate_up_proj": (16384, 5120), "down_proj": (5120, 8192)}.items():
        for part, tensor in nvfp4("", 4 * rows, columns).items():
            stored = tensor.view(4, rows, -1).mT.contiguous() if tensor.dim() else tensor
            suffix = "" if part == ".weight" else part.replace(".", "_")
            tensors[f"layers.{layer}.experts.{name}{suffix}"] = stored
    return tensors


CASES = {
    "dense": dense,
    "comfyui": comfyui,
    "transposed": transposed,
    "experts": lambda layer: experts(layer, 128, 2048, 768),  # Qwen3-30B-A3B's
    "small-experts": lambda layer: experts(layer, 512, 512, 128),
}


def copy_tensors(folder: Path) -> object:
    tensors = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as shard:
            tensors |= {name: shard.get_tensor(name).clone() for name in shard.offset_keys()}
    return tensors


def read_stacks(folder: Path) -> object:
    """As `from_pretrained` reads experts."""
    return [layer.read() for layer in open_checkpoint(folder).experts.values()]


CONTENDERS = {"safetensors": copy_tensors, "load_weights": fourge.load_weights, "stacks": read_stacks}


def memory(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def measure(contender: str, folder: Path) -> tuple[float, int]:
    before, start = memory("VmRSS"), time.process_time()
    _kept = CONTENDERS[contender](folder)
    return time.process_time() - start, memory("VmHWM") - before


def write(case: str, folder: Path) -> None:
    for shard in range(SHARDS):
        save_file(CASES[case](shard), folder / f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors")
    recipe = {} if case == "comfyui" else {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    (folder / "config.json").write_text(json.dumps({"quantization_config": recipe}))
    os.sync()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def run_case(case: str, folder: Path) -> None:
    in_new_process(write, case, folder)
    size = sum(file.stat().st_size for file in folder.iterdir())
    runs = {name: [] for name in CONTENDERS if name != "stacks" or "experts" in case}
    for _ in range(ROUNDS):
        for name, results in runs.items():
            results.append(in_new_process(measure, name, folder))
    print(f"{case}: {size / 1e6:.0f} MB in {SHARDS} shards")
    baseline = statistics.median(seconds for seconds, _ in runs["safetensors"])
    for name, results in runs.items():
        times, peaks = zip(*results, strict=True)
        median, spread = statistics.median(times), f"({min(times):.2f} to {max(times):.2f})"
        peak = f"peak {max(peaks) / size:.2f} of the files"
        print(f"  {name:13}{median:6.2f} s {spread} {median / baseline:5.2f}x, {peak}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            run_case(case, Path(folder))
