"""IBM's Granite MoE: softmax-routed experts in every layer, and four scalar multipliers."""

from pydantic import PositiveFloat, model_validator

from fastdeploy_rocm.model_executor.layers.attention import Attention
from fastdeploy_rocm.model_executor.layers.config import Count, DecoderConfig
from fastdeploy_rocm.model_executor.layers.decoder import CausalLM
from fastdeploy_rocm.model_executor.layers.moe.moe import FusedMoE, Router, StackedExperts
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan


class GraniteMoeConfig(DecoderConfig):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    attention_multiplier: PositiveFloat = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0

    @model_validator(mode="after")
    def _has_enough_experts(self) -> "GraniteMoeConfig":
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok exceeds num_local_experts")
        return self


class GraniteMoeForCausalLM(CausalLM):
    def __init__(self, plan: LoadPlan, config: GraniteMoeConfig) -> None:
        count, hidden = config.num_local_experts, config.hidden_size

        def blocks(layer: str) -> tuple[Attention, FusedMoE]:
            attention = Attention(plan, f"{layer}.self_attn", config, config.attention_multiplier)
            moe = f"{layer}.block_sparse_moe"
            router = Router(plan, f"{moe}.router.layer", count, hidden, config.num_experts_per_tok)
            names = f"{moe}.input_linear.weight", f"{moe}.output_linear.weight"
            experts = StackedExperts(plan, *names, count, hidden, config.intermediate_size)
            return attention, FusedMoE(router, experts)

        super().__init__(
            plan,
            config,
            blocks,
            embedding_scale=config.embedding_multiplier,
            residual_scale=config.residual_multiplier,
            logits_scale=1 / config.logits_scaling,
        )
