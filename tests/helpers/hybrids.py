"""Tiny models with experts, states or layers of several shapes."""

import copy

import tiny

FULL, SLIDING = "full_attention", "sliding_attention"
SMALL_GEMMA4 = {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3, "final_logit_softcapping": 4.0}
SMALL_GEMMA4 |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "pad_token_id": 9}
LARGE_GEMMA4 = {"layer_types": [SLIDING, FULL], "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
LARGE_GEMMA4 |= {"num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 6}
LARGE_GEMMA4 |= {"top_k_experts": 2, "moe_intermediate_size": 12}
OPTIONS = {
    "qwen3_moe": {"norm_topk_prob": True, "head_dim": 16},
    "mixtral": {"sliding_window": 11},
    "gpt_oss": {"swiglu_limit": 1.5},
    "qwen3_5_text": {"num_hidden_layers": 4},
    "qwen3_5": {"tie_word_embeddings": True},
    "qwen3_5_moe_text": {},
    "qwen3_5_moe": {"fused": True},
    "gemma4_text": LARGE_GEMMA4,
    "gemma4": SMALL_GEMMA4,
}


def save(folder, name, **options):
    return tiny.save_model(folder, name, **copy.deepcopy(OPTIONS[name]) | options)
