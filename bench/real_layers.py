"""Checks each precision on layers of a real model with their real inputs, whose outliers random data lacks.

`save` needs the model. `check` needs only the saved file, so it can run on a machine with no network.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import hopper_fp8
import prose
import torch
from torch import Tensor

import fourge

TOKENS = 256
WORST_LAYERS = 4
# Token counts select different kernels. The first token, which has the largest outliers, is in them all.
BATCHES = (1, 16, TOKENS)
# Of all outputs, and of the worst token or weight row.
BOUNDS = {"w4a16": (1e-4, 1e-4), "w4a8": (0.04, 0.07), "w4a4": (1e-4, 1e-4)}


def peak_ratio(x: Tensor) -> float:
    """The worst token's largest magnitude over its median one."""
    magnitudes = x.float().abs()
    return float((magnitudes.amax(-1) / magnitudes.median(-1).values).max())


def save(arguments: argparse.Namespace) -> None:
    model, tokens = prose.load(arguments, torch.bfloat16, TOKENS)
    inputs: dict[str, Tensor] = {}

    def record(name: str, _layer: torch.nn.Module, given: tuple[Tensor, ...]) -> None:
        inputs[name] = given[0][0].clone()

    for name in fourge.convert(model, precision="w4a16", fuse=False).converted:
        model.get_submodule(name).register_forward_pre_hook(partial(record, name))
    with torch.no_grad():
        model(tokens[None])

    ranked = sorted(inputs, key=lambda name: peak_ratio(inputs[name]), reverse=True)
    kinds: dict[str, list[str]] = {}
    for name in ranked:
        kinds.setdefault(name.rpartition(".")[2], []).append(name)
    typical = [names[len(names) // 2] for names in kinds.values()]
    chosen = ranked[:WORST_LAYERS] + typical
    torch.save({name: (inputs[name], model.get_submodule(name).qweight) for name in chosen}, arguments.file)
    print(f"Saved {len(set(chosen))} layers in {arguments.file.stat().st_size / 1e6:.1f} MB")


def error_cells(result: Tensor, x: Tensor, weight: Tensor, bounds: tuple[float, float]) -> str:
    """Relative L2 against fp64: of all outputs, of the worst token, and of the worst weight row."""
    expected = x.double() @ weight.double().T
    difference = result.double() - expected

    def cell(dim: int | None, bound: float) -> str:
        error = float((difference.norm(dim=dim) / expected.norm(dim=dim)).max())
        return f"{100 * error:8.{2 if error > 1e-4 else 5}f}{' ' if error <= bound else '*'}"

    whole, each = bounds
    if len(x) < 64:  # too few outputs in a row for a relative error to mean anything
        return cell(None, each) + cell(1, each) + f"{'-':>8} "
    return cell(None, whole) + cell(1, each) + cell(0, each)


def products(x: Tensor, weight: fourge.QTensor, emulate: bool) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each precision's result, with the activations that it is measured against."""
    for precision in BOUNDS:
        if emulate and precision == "w4a8":
            result = hopper_fp8.round_tokens(x) @ hopper_fp8.round_weight(weight).T
        else:
            result = fourge.linear(x, weight, precision=precision, out_dtype=torch.float32)
        yield precision, result, fourge.quantize(x, per_row=True).dequantize() if precision == "w4a4" else x


def check(arguments: argparse.Namespace) -> None:
    layers: dict[str, Any] = torch.load(arguments.file, map_location=arguments.device, weights_only=True)
    print("Relative error in percent: all outputs, worst token, worst row. * is above the bound.")
    print(f"{'layer':34}{'peak':>8}{'M':>5}" + "".join(f"{precision:>27}" for precision in BOUNDS))
    for name, (inputs, weight) in layers.items():
        for batch in BATCHES:
            x = inputs[:batch]
            line = f"{name:34}{peak_ratio(x):8.0f}{len(x):5}"
            for precision, result, operand in products(x, weight, arguments.emulate_hopper):
                line += error_cells(result, operand, weight.dequantize(), BOUNDS[precision])
            print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(required=True)
    saving = modes.add_parser(
        "save", help="keep the layers with the worst outliers, and one typical of each kind"
    )
    prose.add_arguments(saving)
    checking = modes.add_parser("check", help="compare each precision with fp64")
    checking.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    checking.add_argument("--emulate-hopper", action="store_true", help="round w4a8 as Hopper does")
    for mode, run in ((saving, save), (checking, check)):
        mode.add_argument("file", type=Path)
        mode.set_defaults(run=run)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
