"""Time and peak memory of `from_pretrained` on the CPU, beside copying every tensor with safetensors.

It writes an NVFP4 checkpoint with a real model's widths and random codes, which stays in the page cache.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from models import HEADS, LLAMA, QWEN
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

import fourge

SIZES = {"Llama": LLAMA | HEADS, "Qwen3Moe": QWEN | HEADS}
LAYERS_IN_A_SHARD = 4


def random_layer(name: str, rows: int, columns: int) -> dict[str, Tensor]:
    scales = torch.randint(0x30, 0x7F, (rows, columns // 16), dtype=torch.uint8)
    return {
        f"{name}.weight": torch.empty(rows, columns // 16, dtype=torch.int64).random_().view(torch.uint8),
        f"{name}.weight_scale": scales.view(torch.float8_e4m3fn),
        f"{name}.weight_scale_2": torch.rand(()) / 1e4,
        f"{name}.input_scale": torch.tensor(0.01),
    }


def stored(name: str, shape: torch.Size) -> dict[str, Tensor]:
    """As ModelOpt stores a parameter: experts one by one."""
    if name.endswith("_proj.weight"):
        return random_layer(name.removesuffix(".weight"), *shape)
    if len(shape) < 3:
        return {name: torch.ones(shape, dtype=torch.bfloat16)}
    container, _, projection = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
    names = (f"{container}.{expert}.{part}" for expert in range(shape[0]) for part in parts)
    layers = (random_layer(name, shape[1] // len(parts), shape[2]) for name in names)
    return {key: tensor for layer in layers for key, tensor in layer.items()}


def write(folder: Path, family: str, layers: int) -> None:
    config = getattr(transformers, f"{family}Config")(num_hidden_layers=layers, **SIZES[family])
    with torch.device("meta"):
        state = list(transformers.AutoModelForCausalLM.from_config(config).state_dict().items())
    step = len(state) * LAYERS_IN_A_SHARD // layers
    shards = [state[start : start + step] for start in range(0, len(state), step)]
    for index, shard in enumerate(shards):
        tensors = {key: part for name, tensor in shard for key, part in stored(name, tensor.shape).items()}
        save_file(tensors, folder / f"model-{index + 1:05}-of-{len(shards):05}.safetensors")
    recipe = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | recipe))


def copy_tensors(folder: Path) -> Any:
    files = (safe_open(path, "pt") for path in folder.glob("*.safetensors"))
    return [file.get_tensor(name).clone() for file in files for name in file.offset_keys()]


def load_model(folder: Path) -> Any:
    return fourge.from_pretrained(folder, device="cpu")


def resident_bytes(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return 1024 * int(line.split()[1])


def measure(load: Any, folder: Path, family: str) -> tuple[float, int]:
    """Seconds, and the peak's rise. Importing the model's code does not count."""
    getattr(transformers, f"{family}ForCausalLM")
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    loaded = load(folder)
    seconds = time.perf_counter() - start
    del loaded
    return seconds, resident_bytes("VmHWM") - before


def in_a_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=SIZES)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_a_new_process(write, folder, given.family, given.layers)
        sizes = [path.stat().st_size for path in folder.glob("*.safetensors")]
        print(f"checkpoint {sum(sizes) / 1e9:.2f} GB, largest shard {max(sizes) / 1e9:.2f} GB")
        rounds = [
            [in_a_new_process(measure, load, folder, given.family) for load in (copy_tensors, load_model)]
            for _ in range(given.rounds)
        ]
    for label, results in zip(("safetensors", "from_pretrained"), zip(*rounds, strict=True), strict=True):
        seconds, peaks = zip(*results, strict=True)
        print(f"{label}: {statistics.median(seconds):.2f} s, peak {max(peaks) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
