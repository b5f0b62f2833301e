"""The configs of the tiny ERNIE, Qwen3, GLM and Mixtral checkpoints that make_goldens.py writes."""

from typing import Any

import transformers


def family_configs(shape: dict[str, Any]) -> dict[str, Any]:
    # Four heads of 12 make q_proj and o_proj square, which is where a wrong layout could hide.
    shared = shape | {
        "hidden_size": 48,
        "intermediate_size": 27,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rms_norm_eps": 0.05,
    }

    def config(name: str, theta: float = 1e6, **own: Any) -> Any:
        rope = {"rope_type": "default", "rope_theta": theta}
        return getattr(transformers, name)(**shared | own, rope_parameters=rope)

    return {
        "tiny_ernie": config("Ernie4_5Config", 5e5, head_dim=16, tie_word_embeddings=True),
        "tiny_ernie_moe": config(
            "Ernie4_5_MoeConfig",
            num_hidden_layers=4,
            tie_word_embeddings=False,
            moe_intermediate_size=11,
            moe_num_experts=8,
            moe_k=3,
            moe_num_shared_experts=2,
            moe_layer_start_index=1,
            moe_layer_end_index=2,
        ),
        "tiny_qwen3": config(
            "Qwen3Config", head_dim=24, attention_bias=True, tie_word_embeddings=True
        ),
        "tiny_qwen3_moe": config(
            "Qwen3MoeConfig",
            num_hidden_layers=3,
            head_dim=16,
            moe_intermediate_size=11,
            num_experts=8,
            num_experts_per_tok=3,
            norm_topk_prob=True,
            mlp_only_layers=[1],
        ),
        "tiny_qwen3_moe_unnormalised": config(
            "Qwen3MoeConfig",
            tie_word_embeddings=True,
            moe_intermediate_size=11,
            num_experts=8,
            num_experts_per_tok=2,
            norm_topk_prob=False,
            decoder_sparse_step=2,
        ),
        "tiny_glm4_moe_qk_norm": config(
            "Glm4MoeConfig",
            head_dim=16,
            attention_bias=True,
            use_qk_norm=True,
            moe_intermediate_size=11,
            n_routed_experts=8,
            num_experts_per_tok=3,
            routed_scaling_factor=2.5,
        ),
        "tiny_mixtral": config("MixtralConfig", num_local_experts=4, num_experts_per_tok=2),
    }
