"""MoE models of transformers, with weights large enough for every part to show in the logits."""

import torch

from tiny_models import CONTEXT, VOCABULARY, transformers

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 3,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_QWEN = {"num_experts": 8, "moe_intermediate_size": 32, "head_dim": 16}
_GROUPED = {
    "n_routed_experts": 16,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}

FAMILIES = {
    "Qwen3Moe": _QWEN | {"norm_topk_prob": True},
    "DeepseekV3": _GROUPED
    | {"first_k_dense_replace": 0, "q_lora_rank": 32, "kv_lora_rank": 32}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    "GptOss": {"num_local_experts": 8, "head_dim": 16},
    "Mixtral": {"num_local_experts": 8},
    "Qwen3Next": _QWEN | {"shared_expert_intermediate_size": 32, "layer_types": ["full_attention"] * 2},
    "Glm4Moe": _GROUPED | {"first_k_dense_replace": 0, "head_dim": 16},
    "NemotronH": _GROUPED
    | {"layers_block_type": ["moe", "attention", "moe"], "num_hidden_layers": 3, "head_dim": 16}
    | {"moe_shared_expert_intermediate_size": 32, "moe_latent_size": 32},
    "Gemma4Text": _QWEN
    | {"enable_moe_block": True, "top_k_experts": 3, "global_head_dim": 16, "hidden_size_per_layer_input": 0},
    "DeepseekV4": {"n_routed_experts": 8, "moe_intermediate_size": 32, "swiglu_limit": 2.0}
    | {"mlp_layer_types": ["hash_moe", "moe"], "layer_types": ["sliding_attention"] * 2}
    | {"head_dim": 32, "num_key_value_heads": 1, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16},
    "Llama4Text": {"num_local_experts": 8, "intermediate_size_mlp": 96, "head_dim": 16},
}


def moe_model(family, **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**_SIZES | FAMILIES[family] | options)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("gate_up_proj", "up_proj")):
            tensor.normal_(std=0.4)  # reaches the clamps
        elif name.endswith(("bias", "gate.weight", "router.weight")):
            tensor.normal_(std=0.2)
        elif name.endswith("tid2eid"):
            tensor.random_(config.n_routed_experts)
    return model
