"""Small mixtures of experts, one for each way in which transformers names and stores them."""

import torch

from tiny_models import llama


def qwen3_moe():
    return llama("Qwen3Moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, head_dim=16)


def mixtral():
    return llama("Mixtral", num_local_experts=4)


def gpt_oss():
    model = llama("GptOss", num_local_experts=4, num_experts_per_tok=2, head_dim=16, rope_parameters=None)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def llama4():
    return llama("Llama4Text", num_local_experts=4, intermediate_size_mlp=96, head_dim=16, pad_token_id=None)


def saved(model, folder):
    model.save_pretrained(folder, max_shard_size="100KB")
    return folder
