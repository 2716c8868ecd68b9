"""Generates with a mixture of experts that is spread over several processes, on CPUs.

    torchrun --nnodes 1 --nproc-per-node 2 examples/expert_parallel.py [checkpoint]

Without a checkpoint it makes a tiny one with random weights.
"""

import sys
import tempfile

import torch
import torch.distributed as dist
import transformers

import fourge


def write_tiny_checkpoint(folder: str) -> None:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=256, hidden_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=4,
        num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32, initializer_range=0.2,
    )  # fmt: skip
    model = transformers.Qwen3MoeForCausalLM(config)
    fourge.convert(model, precision="w4a16")
    fourge.save_pretrained(model, folder)


def main(scratch: str) -> None:
    rank, paths = dist.get_rank(), sys.argv[1:2] or [scratch]
    if rank == 0 and paths == [scratch]:
        write_tiny_checkpoint(scratch)
    dist.broadcast_object_list(paths)
    model = fourge.from_pretrained(paths[0], device="cpu", expert_group=dist.group.WORLD)
    layer = next(part for part in model.modules() if isinstance(part, fourge.distributed.ExpertParallel))

    # The ranks have prompts and answers of different lengths. With synced_gpus, one that has finished
    # goes on calling the model until all have, since the others still need its experts.
    prompt = torch.arange(1, 4 + rank)[None]
    tokens = model.generate(prompt, max_new_tokens=4 + 3 * rank, do_sample=False, synced_gpus=True)
    sys.stdout.write(f"rank {rank}, experts {layer.own_experts}: {tokens[0].tolist()}\n")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
    dist.destroy_process_group()
