"""How fast fourge.moe reads its experts on the CPU, beside a plain read on the same threads."""

import argparse
from functools import partial

import torch
from torch import Tensor

import fourge
from fourge.bench.timing import EagerTimer, Method, median_seconds

CPU = torch.device("cpu")
ROUTINGS = 16
READ_BYTES = 2**25


def random_experts(count: int, rows: int, columns: int) -> fourge.QTensor:
    return fourge.stack([fourge.quantize(torch.randn(rows, columns) / columns**0.5)] * count)


def routings(tokens: int, experts: int, top_k: int) -> list[Tensor]:
    """Single tokens take the experts in turn, so that no cache still holds one when it comes again."""
    if tokens == 1:
        return list(torch.randperm(experts)[: experts - experts % top_k].view(-1, 1, top_k))
    return list(torch.rand(ROUTINGS, tokens, experts).topk(top_k).indices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--inner", type=int, default=768)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 512])
    parser.add_argument("--precision", default="w4a8")
    parser.add_argument("--rounds", type=int, default=41)
    args = parser.parse_args()

    torch.manual_seed(0)
    gate_up = random_experts(args.experts, 2 * args.inner, args.hidden)
    down = random_experts(args.experts, args.hidden, args.inner)
    stack_bytes = (gate_up.shape.numel() + down.shape.numel()) * 9 // 16
    memory = torch.ones(max(stack_bytes // READ_BYTES, ROUTINGS), READ_BYTES // 4)
    method = Method(rounds=args.rounds, pause_seconds=0)

    print(f"{torch.get_num_threads()} threads, {stack_bytes / 1e6:.0f} MB of experts\n")
    print("| Tokens | ms | Experts read, GB/s | Plain read, GB/s | Share |\n| --- | --- | --- | --- | --- |")
    for tokens in args.tokens:
        x = torch.randn(tokens, args.hidden, dtype=torch.bfloat16)
        weights = torch.rand(tokens, args.top_k)
        all_ids = routings(tokens, args.experts, args.top_k)
        layer = partial(fourge.moe, x, gate_up, down, precision=args.precision)
        timers = {
            "moe": EagerTimer([partial(layer, ids, weights) for ids in all_ids], CPU),
            "read": EagerTimer([row.sum for row in memory], CPU),
        }
        seconds = median_seconds(timers, method)
        used = sum(len(ids.unique()) for ids in all_ids) / len(all_ids)
        ours = stack_bytes * used / args.experts / seconds["moe"] / 1e9
        plain = READ_BYTES / seconds["read"] / 1e9
        print(f"| {tokens} | {seconds['moe'] * 1e3:.3g} | {ours:.1f} | {plain:.1f} | {ours / plain:.0%} |")


if __name__ == "__main__":
    main()
