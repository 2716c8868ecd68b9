"""Host time of an eager fourge.nn.Linear call beside nn.Linear's, on a layer too small to matter."""

import argparse
from functools import partial

import torch

import fourge
from fourge.bench.timing import EagerTimer, Method, median_seconds


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(parser.parse_args().device)
    x = torch.randn(1, 1, 128, dtype=torch.bfloat16, device=device)
    for bias in (False, True):
        plain = torch.nn.Linear(128, 16, bias=bias, dtype=x.dtype, device=device)
        layers: dict[str, torch.nn.Module] = {"nn.Linear": plain}
        for precision in ("w4a16", "w4a8", "w4a4"):
            layers[precision] = fourge.nn.Linear.from_float(plain.weight, plain.bias, precision=precision)
        timers = {name: EagerTimer([partial(layer, x)], device) for name, layer in layers.items()}
        medians = median_seconds(timers, Method(rounds=20, turn_seconds=0.01, pause_seconds=0))
        print(
            f"bias={bias}:", ", ".join(f"{name} {seconds * 1e6:.1f} us" for name, seconds in medians.items())
        )


if __name__ == "__main__":
    main()
